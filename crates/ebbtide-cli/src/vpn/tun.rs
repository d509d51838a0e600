//! A Linux TUN device with segmentation offload: the system hands over, and takes, up to 64 KiB of
//! one flow in a call.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use ipnet::IpNet;
use tun_rs::{AsyncDevice, DeviceBuilder, DeviceImpl, GROTable, VIRTIO_NET_HDR_LEN};

use super::Device;
use super::netlink::Interface;
use crate::error::{Error, Kind, Result};
use crate::tuning;
use crate::tunnel::{Dropped, Status, lock};

/// The most packets that one read stands for.
const SEGMENTS: usize = 128;
const LARGEST_PACKET: usize = u16::MAX as usize;

pub(super) struct Tun {
    /// Dropped first, while there is still a device to clean.
    interface: Mutex<Interface>,
    device: AsyncDevice,
    name: String,
    reading: Mutex<Reading>,
    writing: Mutex<Writing>,
    status: Arc<Status>,
}

struct Reading {
    whole: Vec<u8>,
    packets: Vec<Vec<u8>>,
    lengths: Vec<usize>,
}

struct Writing {
    flows: GROTable,
    /// Each has room for those that are merged into it.
    packets: Vec<Vec<u8>>,
}

impl Tun {
    pub(super) fn open(name: &str, mtu: u16, status: Arc<Status>) -> Result<Self> {
        let create = || {
            let device = DeviceBuilder::new()
                .name(name)
                .mtu(mtu)
                .offload(true)
                .build_async()?;
            let interface = Interface::new(device.if_index()?)?;
            interface.limit_segments(SEGMENTS as u32)?;
            io::Result::Ok((device.name()?, interface, device))
        };
        let (name, interface, device) = create().map_err(|error| cannot_create(&error))?;
        let slots = SEGMENTS + tuning::PACKET_BATCH;
        let merged = || Vec::with_capacity(LARGEST_PACKET + 2 * VIRTIO_NET_HDR_LEN);
        Ok(Self {
            interface: interface.into(),
            device,
            name,
            reading: Mutex::new(Reading {
                whole: vec![0; VIRTIO_NET_HDR_LEN + LARGEST_PACKET],
                packets: vec![vec![0; mtu.into()]; slots],
                lengths: vec![0; slots],
            }),
            writing: Mutex::new(Writing {
                flows: GROTable::new(),
                packets: std::iter::repeat_with(merged)
                    .take(tuning::PACKET_BATCH)
                    .collect(),
            }),
            status,
        })
    }
}

impl Device for Tun {
    fn name(&self) -> &str {
        &self.name
    }

    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        deliver: &mut dyn FnMut(&[&[u8]]),
    ) -> Poll<io::Result<()>> {
        let Reading {
            whole,
            packets,
            lengths,
        } = &mut *lock(&self.reading);
        let mut count = 0;
        while count == 0 {
            ready!(self.device.poll_readable(cx))?;
            while count < tuning::PACKET_BATCH {
                let (packets, lengths) = (&mut packets[count..], &mut lengths[count..]);
                match self.device.try_recv_multiple(whole, packets, lengths, 0) {
                    Ok(read) => count += read,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(error) if error.raw_os_error().is_some() => return Poll::Ready(Err(error)),
                    // Someone has raised the MTU, most likely.
                    Err(_) => self.status.count(Dropped::TooBig, 1),
                }
            }
        }
        let read = packets.iter().zip(&lengths[..count]);
        deliver(
            &read
                .map(|(packet, length)| &packet[..*length])
                .collect::<Vec<_>>(),
        );
        Poll::Ready(Ok(()))
    }

    fn write(&self, batch: &[&[u8]]) {
        let Writing { flows, packets } = &mut *lock(&self.writing);
        for batch in batch.chunks(packets.len()) {
            for (buffer, packet) in packets.iter_mut().zip(batch) {
                buffer.resize(VIRTIO_NET_HDR_LEN, 0);
                buffer.extend_from_slice(packet);
            }
            // A TUN device never makes a writer wait.
            let packets = &mut packets[..batch.len()];
            if DeviceImpl::send_multiple(&self.device, flows, packets, VIRTIO_NET_HDR_LEN).is_err()
            {
                self.status.count(Dropped::Undeliverable, 1);
            }
        }
    }

    fn configure(&self, addresses: &[IpNet], routes: &[IpNet]) -> Result<()> {
        lock(&self.interface).configure(addresses, routes).map_err(|(network, error)| {
            let message = format!(
                "cannot set up {network} on {}: {error}; check that the system has that IP version",
                self.name
            );
            Error::new(Kind::Device, message)
        })
    }
}

fn cannot_create(error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "run this as root, or with CAP_NET_ADMIN and access to /dev/net/tun"
        }
        io::ErrorKind::ResourceBusy | io::ErrorKind::InvalidInput => {
            "give --interface a free name of at most 15 characters"
        }
        _ => "load the tun module, or in a container pass /dev/net/tun in",
    };
    Error::new(
        Kind::Device,
        format!("cannot create a TUN device: {error}; {remedy}"),
    )
}
