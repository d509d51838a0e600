//! Keeps a client's device in step with what the server says, and its routes clear of the server.

use std::net::IpAddr;

use if_addrs::IfAddr;
use ipnet::IpNet;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

use super::capsules::Range;
use super::{Device, VpnArgs, routes};
use crate::client::Uplink;
use crate::error::Result;
use crate::{console, tuning};

/// What the server has said last.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) addresses: Vec<IpNet>,
    pub(super) ranges: Vec<Range>,
}

/// What the device should have.
#[derive(Default, PartialEq)]
struct Setup {
    addresses: Vec<IpNet>,
    /// As the user is told of them.
    networks: Vec<IpNet>,
    routes: Vec<IpNet>,
    declined: Vec<Range>,
}

/// Ends only if the device cannot be set up.
pub(super) async fn follow(
    mut settings: watch::Receiver<Settings>,
    device: &dyn Device,
    uplink: &Uplink,
    args: &VpnArgs,
    transport: String,
) -> Result<std::convert::Infallible> {
    _ = settings
        .wait_for(|settings| !settings.addresses.is_empty())
        .await;
    let mut applied = Setup::default();
    loop {
        let current = settings.borrow_and_update().clone();
        let wanted = Setup::new(current, args, &uplink.server_ips(), &local_networks(device));
        if wanted != applied {
            let addresses = wanted.apply(device, args)?;
            wanted.tell(&applied, &addresses, device.name());
            // Only the first is printed.
            console::json(&json!({
                "ok": true,
                "interface": device.name(),
                "addresses": addresses.iter().map(IpNet::addr).collect::<Vec<_>>(),
                "routes": wanted.networks.iter().map(IpNet::to_string).collect::<Vec<_>>(),
                "transport": transport,
            }))?;
            applied = wanted;
        }
        _ = timeout(tuning::RELOAD_INTERVAL, settings.changed()).await;
    }
}

impl Setup {
    fn new(settings: Settings, args: &VpnArgs, server: &[IpAddr], local: &[IpNet]) -> Self {
        let Settings { addresses, ranges } = settings;
        let (taken, mut declined): (Vec<_>, Vec<_>) = (ranges.into_iter())
            .partition(|range| args.accept_routes || routes::is_modest(range, &addresses, local));
        declined.retain(|range| {
            !(args.route.iter()).any(|own| own.contains(&range.start) && own.contains(&range.end))
        });
        // Not merged: a subnet must beat a local network that a wider route would lose to.
        let networks = [routes::networks(&taken), args.route.clone()].concat();
        Self {
            routes: routes::around(&networks, server, local),
            addresses,
            networks,
            declined,
        }
    }

    /// Returns the addresses that the device has got.
    fn apply(&self, device: &dyn Device, args: &VpnArgs) -> Result<Vec<IpNet>> {
        let Err(error) = device.configure(&self.addresses, &self.routes) else {
            return Ok(self.addresses.clone());
        };
        // A system without IPv6 still has a use for IPv4, unless the user counts on a route.
        let only_v4 = |all: &[IpNet]| {
            all.iter()
                .copied()
                .filter(|net| net.addr().is_ipv4())
                .collect::<Vec<_>>()
        };
        let addresses = only_v4(&self.addresses);
        if addresses.is_empty() || only_v4(&args.route) != args.route {
            return Err(error);
        }
        device.configure(&addresses, &only_v4(&self.routes))?;
        console::warn(error);
        Ok(addresses)
    }

    fn tell(&self, before: &Self, addresses: &[IpNet], name: &str) {
        for address in addresses
            .iter()
            .filter(|new| !before.addresses.contains(new))
        {
            console::note(format_args!("address {} on {name}", address.addr()));
        }
        for network in self
            .networks
            .iter()
            .filter(|new| !before.networks.contains(new))
        {
            console::note(format_args!("routing {network} through {name}"));
        }
        for network in before
            .networks
            .iter()
            .filter(|old| !self.networks.contains(old))
        {
            console::note(format_args!("no longer routing {network}"));
        }
        if let Some(Range { start, end, .. }) = self
            .declined
            .first()
            .filter(|_| self.declined != before.declined)
        {
            console::warn(format_args!(
                "the server offers more routes, such as {start} to {end}; take them with \
                 --accept-routes, or some with --route"
            ));
        }
    }
}

/// The networks that this machine is on, besides the tunnel.
fn local_networks(device: &dyn Device) -> Vec<IpNet> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let others = interfaces.filter(|other| !other.is_loopback() && other.name != device.name());
    let networks = others.filter_map(|other| match other.addr {
        IfAddr::V4(at) => IpNet::new(at.ip.into(), at.prefixlen).ok(),
        IfAddr::V6(at) => IpNet::new(at.ip.into(), at.prefixlen).ok(),
    });
    networks.map(|network| network.trunc()).collect()
}
