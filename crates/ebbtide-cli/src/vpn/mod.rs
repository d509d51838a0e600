//! The `vpn` command: IP packets between TUN devices, by CONNECT-IP (RFC 9484).
//!
//! A [`Hub`] is the server's router, and a [`client`] one of its members. Each end sends through a
//! [`port`], and knows its system only as a [`Device`], so all but `tun` runs without privileges.

mod capsules;
mod client;
mod hub;
mod icmp;
#[cfg(target_os = "linux")]
mod netlink;
mod packet;
mod pool;
mod port;
mod psp;
mod routes;
mod setup;
mod spread;
#[cfg(test)]
mod tests;
#[cfg(target_os = "linux")]
mod tun;

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use clap::{Args, ValueHint};
use http::HeaderName;
use ipnet::IpNet;

pub(crate) use self::hub::{Hub, Visit};
pub(crate) use self::spread::tune;
use crate::args::{ClientArgs, CommonArgs, ServeArgs, ServerArgs};
use crate::client::{Uplink, Url};
use crate::error::{Error, Kind, Result};
use crate::serve::{self, Tunnels};
use crate::signals::Stop;
use crate::tunnel::Status;
use crate::{console, tuning};

/// A secret of the client's choosing, by which it gets its addresses back on a new connection.
const LEASE: HeaderName = HeaderName::from_static("ebbtide-lease");

#[derive(Args)]
pub(crate) struct VpnArgs {
    /// The server to join, such as https://example.com:4433
    #[arg(value_hint = ValueHint::Url, required_unless_present = "serve")]
    url: Option<Url>,
    /// Run the server; needs --token-file or --client-ca
    #[arg(long, requires = "subnet", conflicts_with_all = ["url", "address", "ClientArgs"])]
    pub(crate) serve: bool,
    /// The addresses that a server hands out, of which it takes the first; once for IPv4, and once
    /// for IPv6
    #[arg(long, value_name = "CIDR", conflicts_with = "url", value_parser = parse_subnet)]
    subnet: Vec<IpNet>,
    /// A network that this client reaches through the tunnel, or that this server offers;
    /// 0.0.0.0/0 and ::/0 for all; repeatable
    #[arg(long, value_name = "CIDR", value_parser = parse_route)]
    route: Vec<IpNet>,
    /// Take every route that the server offers, and not only those to other private networks
    #[arg(long, conflicts_with = "serve")]
    accept_routes: bool,
    /// The address that a client asks for; once for IPv4, and once for IPv6
    #[arg(long, value_name = "IP")]
    address: Vec<IpAddr>,
    /// The name of the TUN device [default: the first free of ebbtide0, ebbtide1 and so on]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The device's MTU
    #[arg(long, value_name = "BYTES", default_value_t = tuning::VPN_MTU)]
    #[arg(value_parser = clap::value_parser!(u16).range(1280..=9000))]
    mtu: u16,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    pub(crate) common: CommonArgs,
}

/// This end's way into its own system's network stack.
trait Device: Send + Sync {
    fn name(&self) -> &str;

    /// Passes one batch of the packets that the system has routed here to `deliver`.
    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        deliver: &mut dyn FnMut(&[&[u8]]),
    ) -> Poll<io::Result<()>>;

    /// Hands well-formed packets to the system.
    fn write(&self, packets: &[&[u8]]);

    /// Replaces the device's addresses and routes. One that fails does not stop the others.
    fn configure(&self, addresses: &[IpNet], routes: &[IpNet]) -> Result<()>;
}

pub(crate) async fn run(args: VpnArgs) -> Result<()> {
    match args.url.clone() {
        Some(url) => join(&url, args).await,
        None => serve(args).await,
    }
}

async fn serve(mut args: VpnArgs) -> Result<()> {
    if !serve::host::needs_credentials(&args.server, &args.common) {
        return Err(Error::usage(
            "--serve would let anyone into this network; add --token-file (see `ebbtide token`) or --client-ca",
        ));
    }
    check_families("--subnet", args.subnet.iter().map(IpNet::addr))?;
    let status = Status::listen()?;
    let device = open_device(&args, &status)?;
    let stations = psp::listen(&mut args, &status)?;
    let hub = Hub::new(
        device.clone(),
        &args.subnet,
        &args.route,
        stations,
        status.clone(),
    )?;
    for address in hub.addresses() {
        console::note(format_args!("address {address} on {}", device.name()));
    }
    let routing = tokio::spawn(hub.clone().route());
    let site = ServeArgs {
        server: args.server,
        common: args.common,
        ..ServeArgs::default()
    };
    tokio::select! {
        outcome = serve::host_site(site, Tunnels::new(Vec::new(), Some(hub), status)) => outcome,
        Ok(error) = routing => Err(error),
    }
}

async fn join(url: &Url, mut args: VpnArgs) -> Result<()> {
    if args.server != ServerArgs::default() {
        return Err(Error::usage("the server options need --serve; see --help"));
    }
    check_families("--address", args.address.iter().copied())?;
    let (mut stop, status) = (Stop::listen()?, Status::listen()?);
    let psp = psp::Plan::of(&mut args)?;
    let tune = |transport: &mut _| tune(transport, &args.common);
    let uplink = Uplink::new(url, &args.client, &args.common, tune, status.clone())?;
    let device = open_device(&args, &status)?;
    let outcome = tokio::select! {
        error = client::run(&uplink, device, &args, psp, status.clone()) => Err(error),
        () = stop.requested() => Ok(()),
    };
    uplink.close().await;
    status.report_drops();
    outcome
}

#[cfg(target_os = "linux")]
fn open_device(args: &VpnArgs, status: &Arc<Status>) -> Result<Arc<dyn Device>> {
    let name = args.interface.as_deref().unwrap_or("ebbtide%d");
    Ok(Arc::new(tun::Tun::open(name, args.mtu, status.clone())?))
}

#[cfg(not(target_os = "linux"))]
fn open_device(_: &VpnArgs, _: &Arc<Status>) -> Result<Arc<dyn Device>> {
    Err(Error::new(
        Kind::Device,
        "`vpn` needs Linux; use `forward` here",
    ))
}

/// Reads the device until it fails.
async fn pump(device: &dyn Device, mut deliver: impl FnMut(&[&[u8]]) + Send) -> Error {
    loop {
        if let Err(error) = poll_fn(|cx| device.poll_read(cx, &mut deliver)).await {
            let name = device.name();
            let message = format!("cannot read {name}: {error}; check that nothing removes it");
            return Error::new(Kind::Device, message);
        }
        // The batch should leave while it is still in the cache.
        tokio::task::yield_now().await;
    }
}

fn check_families(flag: &str, addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.partition(IpAddr::is_ipv4);
    match v4.len().max(v6.len()) {
        0 | 1 => Ok(()),
        _ => Err(Error::usage(format!(
            "{flag} is repeated within one IP version; give it once for IPv4 and once for IPv6"
        ))),
    }
}

fn parse_route(text: &str) -> Result<IpNet, &'static str> {
    let route = text
        .parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    route
        .map(|route| route.trunc())
        .map_err(|_| "expected a network, such as 192.168.7.0/24, 0.0.0.0/0 or fd00:7::/64")
}

/// The result's own address is the server's: the one that was typed, or else the first.
fn parse_subnet(text: &str) -> Result<IpNet, &'static str> {
    let subnet: IpNet =
        (text.parse()).map_err(|_| "expected a network, such as 10.7.0.0/24 or fd00:7::/64")?;
    if subnet.prefix_len() + 2 > subnet.max_prefix_len() {
        return Err("it has no room for a server and a client");
    }
    let own = pool::hosts(subnet)
        .next()
        .filter(|_| subnet == subnet.trunc());
    let own = own.unwrap_or(subnet.addr());
    match packet::is_routable(subnet.network()) && own != subnet.broadcast() {
        true => IpNet::new(own, subnet.prefix_len()).map_err(|_| "its prefix is too long"),
        false => Err("its addresses cannot be given to hosts"),
    }
}
