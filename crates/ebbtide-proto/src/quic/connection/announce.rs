//! A server's further addresses. RFC 10069 leaves their discovery open, so they travel in a frame
//! of our own, and only to a client whose transport parameters ask for it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::Connection;
use super::handshake::Role;
use crate::error::{Code, TransportError};
use crate::limits::ANNOUNCED_ADDRESSES;
use crate::quic::builder::Builder;
use crate::recovery::sent::SentFrame;
use crate::wire::frame::Frame;
use crate::wire::multipath::{read_addresses, write_addresses};
use crate::{Event, PathError, Side};

/// The newest list, at either end.
#[derive(Debug)]
pub(super) struct Announcement {
    pub(super) sequence: u64,
    addresses: Vec<SocketAddr>,
    pub(super) due: bool,
}

impl Connection {
    /// Tells a client of further addresses that it may open paths to, in place of any before. The
    /// first eight count, and only an Ebbtide client hears of them.
    pub fn announce_addresses(&mut self, addresses: &[SocketAddr]) -> Result<(), PathError> {
        self.check_multipath()?;
        if self.side == Side::Client {
            return Err(PathError::NotAllowed);
        }
        if self.peer.takes_addresses {
            self.announcement = Some(Box::new(Announcement {
                sequence: self
                    .announcement
                    .as_ref()
                    .map_or(0, |last| last.sequence + 1),
                addresses: addresses
                    .iter()
                    .take(ANNOUNCED_ADDRESSES)
                    .copied()
                    .collect(),
                due: true,
            }));
        }
        Ok(())
    }

    /// The server's newest list, as of [`Event::AddressesAnnounced`]. No path is opened to these
    /// addresses unless the application does so.
    pub fn announced_addresses(&self) -> &[SocketAddr] {
        let announcement = self.announcement.as_ref();
        announcement.map_or(&[], |announcement| &announcement.addresses)
    }

    pub(super) fn announce_configured_addresses(&mut self) {
        if let Role::Server { config, .. } = &self.handshake.role
            && !config.addresses.is_empty()
        {
            let _single_path = self.announce_addresses(&config.clone().addresses);
        }
    }

    pub(super) fn push_announcement(&mut self, builder: &mut Builder<'_>) {
        if let Some(announcement) = self.announcement.as_mut().filter(|a| a.due)
            && let (sequence, list) = (
                announcement.sequence,
                write_addresses(&announcement.addresses),
            )
            && builder.push(&Frame::Addresses(sequence, &list))
        {
            announcement.due = false;
            self.path
                .space
                .sent
                .record_frame(SentFrame::Addresses(sequence));
        }
    }

    pub(super) fn on_addresses(
        &mut self,
        sequence: u64,
        list: &[u8],
    ) -> Result<(), TransportError> {
        let Some(addresses) = read_addresses(list).filter(|_| self.is_multipath()) else {
            return Err(Code::FRAME_ENCODING_ERROR.because("unasked or malformed addresses"));
        };
        if self
            .announcement
            .as_ref()
            .is_none_or(|last| sequence > last.sequence)
        {
            let server = self
                .handshake
                .server_address()
                .unwrap_or(self.addresses().remote);
            let addresses = addresses.into_iter().take(ANNOUNCED_ADDRESSES);
            self.announcement = Some(Box::new(Announcement {
                sequence,
                addresses: addresses
                    .filter(|other| is_plausible(server, *other))
                    .collect(),
                due: false,
            }));
            self.notify(Event::AddressesAnnounced);
        }
        Ok(())
    }
}

/// Whether the server at `known` may send us to `other`. It has no business aiming us at anything
/// closer than itself: our own host, or our own network (RFC 9000 §21.5.6).
pub(crate) fn is_plausible(known: SocketAddr, other: SocketAddr) -> bool {
    let [known, ip] = [known, other].map(|address| address.ip().to_canonical());
    other.port() != 0
        && !ip.is_unspecified()
        && !ip.is_multicast()
        && ip != Ipv4Addr::BROADCAST
        && distance(ip) >= distance(known)
}

fn distance(ip: IpAddr) -> u8 {
    match ip {
        _ if ip.is_loopback() => 0,
        IpAddr::V4(ip) if ip.is_link_local() => 1,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => 1,
        // 100.64.0.0/10 is the space behind a carrier's NAT (RFC 6598).
        IpAddr::V4(ip) if ip.is_private() || ip.to_bits() >> 22 == 0x6440_0000 >> 22 => 2,
        IpAddr::V6(ip) if ip.is_unique_local() => 2,
        _ => 3,
    }
}
