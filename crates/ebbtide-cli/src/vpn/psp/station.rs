//! A UDP socket for PSP, with its master keys, shared by any number of tunnels.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use bytes::BytesMut;
use ebbtide::psp::{Header, MasterKeys, NextHeader, OVERHEAD, Receiver, Sender, Spi};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use socket2::Socket;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::task::AbortHandle;

use super::{Link, Route};
use crate::limits;
use crate::tunnel::{Dropped, Status, lock};

/// The most that one segmented send may hold, over either IP version.
const BATCH_BYTES: usize = 65_000;

pub(in crate::vpn) struct Station {
    pub(in crate::vpn) address: SocketAddr,
    pub(in crate::vpn) keys: Arc<MasterKeys>,
    pub(super) status: Arc<Status>,
    inbox: Arc<Inbox>,
    sealed: Mutex<Box<[u8]>>,
    reader: AbortHandle,
}

/// What the reading task needs.
struct Inbox {
    socket: UdpSocket,
    offloads: UdpSocketState,
    links: Mutex<BTreeMap<Spi, Weak<Link>>>,
    status: Arc<Status>,
}

impl Station {
    pub(in crate::vpn) fn new(socket: Socket, status: Arc<Status>) -> io::Result<Arc<Self>> {
        let keys = Arc::new(MasterKeys::random());
        // Small buffers only cost speed.
        _ = socket.set_recv_buffer_size(limits::DATAGRAM_QUEUE_BYTES);
        _ = socket.set_send_buffer_size(limits::DATAGRAM_QUEUE_BYTES);
        let inbox = Arc::new(Inbox {
            offloads: UdpSocketState::new((&socket).into())?,
            socket: UdpSocket::from_std(socket.into())?,
            links: Mutex::default(),
            status: status.clone(),
        });
        Ok(Arc::new(Self {
            address: inbox.socket.local_addr()?,
            reader: tokio::spawn(inbox.clone().read(Receiver::new(keys.clone()))).abort_handle(),
            sealed: Mutex::new(vec![0; BATCH_BYTES].into()),
            keys,
            status,
            inbox,
        }))
    }

    pub(super) fn direct(&self, spi: Spi, link: &Arc<Link>) {
        lock(&self.inbox.links).insert(spi, Arc::downgrade(link));
    }

    pub(super) fn forget(&self, spi: Spi) {
        lock(&self.inbox.links).remove(&spi);
    }

    /// Cuts off the tunnels that exist, as a NAT that loses its mappings would.
    #[cfg(test)]
    pub(in crate::vpn) fn forget_all(&self) {
        lock(&self.inbox.links).clear();
    }

    /// Packets of one length leave in one call. What the socket has no room for is dropped.
    pub(super) fn send(&self, sender: &mut Sender, route: Route, packets: &[&[u8]]) {
        let (
            Inbox {
                socket, offloads, ..
            },
            now,
        ) = (&*self.inbox, Instant::now());
        let mut sealed = lock(&self.sealed);
        for alike in packets.chunk_by(|a, b| a.len() == b.len()) {
            let size = alike[0].len() + OVERHEAD;
            for batch in alike.chunks((BATCH_BYTES / size).clamp(1, offloads.max_gso_segments())) {
                let mut end = 0;
                for packet in batch {
                    end += sender
                        .seal(now, next_header(packet), packet, &mut sealed[end..])
                        .unwrap_or(0);
                }
                let transmit = Transmit {
                    destination: route.remote,
                    ecn: None,
                    contents: &sealed[..end],
                    segment_size: Some(size),
                    src_ip: route.local,
                };
                match (end > 0).then(|| offloads.try_send(socket.into(), &transmit)) {
                    Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                        self.status.count(Dropped::Queued, batch.len());
                    }
                    Some(Ok(())) => self
                        .status
                        .count(Dropped::Undeliverable, batch.len() - end / size),
                    _ => self.status.count(Dropped::Undeliverable, batch.len()),
                }
            }
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

impl Inbox {
    async fn read(self: Arc<Self>, mut receiver: Receiver) {
        let (mut buffer, mut meta) = (vec![0; 1 << 16], [RecvMeta::default()]);
        let mut unyielded = 0;
        loop {
            let recv = || {
                self.offloads.recv(
                    (&self.socket).into(),
                    &mut [IoSliceMut::new(&mut buffer)],
                    &mut meta,
                )
            };
            // An error is about an earlier packet, and leaves the socket usable.
            if self.socket.async_io(Interest::READABLE, recv).await.is_ok() {
                let [meta] = &meta;
                unyielded += self.on_batch(&mut receiver, &mut buffer[..meta.len], meta);
            }
            if unyielded >= limits::PSP_BATCHES / 2 {
                unyielded = 0;
                tokio::task::yield_now().await;
            }
        }
    }

    /// Returns how much of a turn that was: one for a small batch, and more for a large one.
    fn on_batch(&self, receiver: &mut Receiver, batch: &mut [u8], meta: &RecvMeta) -> usize {
        let (from, now) = (
            Route {
                remote: meta.addr,
                local: meta.dst_ip,
            },
            Instant::now(),
        );
        let turn = 1 + batch.len() / 4096;
        let (mut block, mut admitted) = (BytesMut::new(), Vec::new());
        let room = batch.len();
        for datagram in batch.chunks_mut(meta.stride.max(1)) {
            let link = Header::read(datagram)
                .ok()
                .and_then(|header| lock(&self.links).get(&header.spi)?.upgrade());
            let opened = link.and_then(|link| Some((link, receiver.open(datagram).ok()?)));
            let Some((link, opened)) = opened else {
                self.status.count(Dropped::Forged, 1);
                continue;
            };
            if link.admit(&opened.header, from, now) {
                // Anything but the packet that the header names is passed on empty, as malformed.
                let packet = opened
                    .unpadded()
                    .filter(|ip| next_header(ip) == opened.header.next_header);
                block.reserve(if admitted.is_empty() { room } else { 0 });
                block.extend_from_slice(packet.unwrap_or_default());
                admitted.push((link, block.split().freeze()));
            }
        }
        for run in admitted.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            run[0]
                .0
                .deliver(run.iter().map(|(_, packet)| packet.clone()).collect());
        }
        turn
    }
}

fn next_header(packet: &[u8]) -> NextHeader {
    match packet.first().map(|byte| byte >> 4) {
        None => NextHeader::NONE,
        Some(4) => NextHeader::IPV4,
        Some(_) => NextHeader::IPV6,
    }
}
