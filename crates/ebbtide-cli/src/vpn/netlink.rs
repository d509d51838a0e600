//! One interface's addresses and routes, by rtnetlink. Nothing else in the system is touched.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// Dropping it removes what it added, which a persistent device would otherwise keep.
pub(super) struct Interface {
    socket: Socket,
    index: u32,
    addresses: Vec<IpNet>,
    routes: Vec<IpNet>,
}

impl Interface {
    pub(super) fn new(index: u32) -> io::Result<Self> {
        Ok(Self {
            socket: Socket::new(NETLINK_ROUTE)?,
            index,
            addresses: Vec::new(),
            routes: Vec::new(),
        })
    }

    pub(super) fn limit_segments(&self, most: u32) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = self.index;
        link.attributes.push(LinkAttribute::GsoMaxSegs(most));
        self.ask(Request::SetLink(link), 0)
    }

    /// Adds before it removes, so that no packet slips past meanwhile. Returns the first failure.
    pub(super) fn configure(
        &mut self,
        addresses: &[IpNet],
        routes: &[IpNet],
    ) -> Result<(), (IpNet, io::Error)> {
        let mut outcome = Ok(());
        let mut add = |network: &IpNet, request| match self.ask(request, NLM_F_CREATE) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists && outcome.is_ok() => {
                outcome = Err((*network, error));
            }
            _ => {}
        };
        for new in addresses {
            add(new, Request::NewAddress(self.address(new)));
        }
        // One that cannot be removed has gone already.
        for old in self.addresses.iter().filter(|old| !addresses.contains(old)) {
            _ = self.ask(Request::DelAddress(self.address(old)), 0);
        }
        // All of them, and only now: the kernel flushes IPv4 routes with the last IPv4 address.
        for new in routes {
            add(new, Request::NewRoute(self.route(new)));
        }
        for old in self.routes.iter().filter(|old| !routes.contains(old)) {
            _ = self.ask(Request::DelRoute(self.route(old)), 0);
        }
        (self.addresses, self.routes) = (addresses.to_vec(), routes.to_vec());
        outcome
    }

    fn address(&self, address: &IpNet) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = family(address);
        message.header.prefix_len = address.prefix_len();
        message.header.index = self.index;
        message.header.flags = AddressHeaderFlags::Nodad;
        message.attributes = vec![
            AddressAttribute::Local(address.addr()),
            AddressAttribute::Address(address.addr()),
        ];
        message
    }

    fn route(&self, network: &IpNet) -> RouteMessage {
        let mut message = RouteMessage::default();
        message.header = RouteHeader {
            address_family: family(network),
            destination_prefix_length: network.prefix_len(),
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: RouteProtocol::Static,
            scope: RouteScope::Link,
            kind: RouteType::Unicast,
            ..RouteHeader::default()
        };
        message.attributes = vec![
            RouteAttribute::Destination(network.network().into()),
            RouteAttribute::Oif(self.index),
            // The best metric of each version: IPv6 takes 0 for 1024.
            RouteAttribute::Priority(network.addr().is_ipv6().into()),
        ];
        message
    }

    /// The kernel has answered by the time that the request has been sent.
    fn ask(&self, request: Request, flags: u16) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;
        let (answer, _) = self.socket.recv_from_full()?;
        let answer = NetlinkMessage::<Request>::deserialize(&answer);
        match answer
            .map_err(|error| io::Error::other(error.to_string()))?
            .payload
        {
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
            _ => Ok(()),
        }
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        _ = self.configure(&[], &[]);
    }
}

fn family(network: &IpNet) -> AddressFamily {
    match network {
        IpNet::V4(_) => AddressFamily::Inet,
        IpNet::V6(_) => AddressFamily::Inet6,
    }
}
