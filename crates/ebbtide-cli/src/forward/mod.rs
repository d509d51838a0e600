//! The `forward` command: local ports that lead, through a server, to its `--allow` targets.

mod rule;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use clap::{ArgGroup, Args, ValueHint};
use ebbtide::Connection;
use ebbtide_h3::Tunnel;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::rule::Rule;
use crate::args::{ClientArgs, CommonArgs};
use crate::client::opener::{Opener, Wish};
use crate::client::report::Usage;
use crate::client::{Uplink, Url};
use crate::error::{Error, Kind, Result};
use crate::signals::Stop;
use crate::tunnel::splice::Guarded;
use crate::tunnel::{Status, Target};
use crate::{console, files, limits, transport};

#[derive(Args)]
#[command(group = ArgGroup::new("ports").args(["tcp", "udp"]).required(true).multiple(true))]
pub(crate) struct ForwardArgs {
    /// An `ebbtide serve` that allows the targets, such as https://example.com:4433
    #[arg(value_hint = ValueHint::Url)]
    url: Url,
    /// Forward a local TCP port, on loopback unless ADDR is given, to HOST:PORT; repeatable
    #[arg(short = 'L', long, value_name = "[ADDR:]PORT:HOST:PORT")]
    tcp: Vec<Rule>,
    /// The same for UDP
    #[arg(short = 'U', long, value_name = "[ADDR:]PORT:HOST:PORT")]
    udp: Vec<Rule>,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    pub(crate) common: CommonArgs,
}

pub(crate) async fn run(args: ForwardArgs) -> Result<()> {
    files::raise_open_limit();
    let (mut stop, status) = (Stop::listen()?, Status::listen()?);
    let uplink = Uplink::new(
        &args.url,
        &args.client,
        &args.common,
        |_| {},
        status.clone(),
    )?;
    let outcome = tokio::select! {
        outcome = forward(&args, &uplink, &status) => outcome,
        () = stop.requested() => Ok(()),
    };
    uplink.close().await;
    status.report_drops();
    outcome
}

async fn forward(args: &ForwardArgs, uplink: &Uplink, status: &Arc<Status>) -> Result<()> {
    let opener = uplink.opener();
    let lane = |rule: &Rule| {
        Arc::new(Lane {
            target: rule.target.clone(),
            opener: opener.clone(),
            status: status.clone(),
        })
    };
    // Connections that come before the server has answered wait for it.
    let (mut ports, mut bound) = (JoinSet::new(), Vec::new());
    for rule in &args.tcp {
        let (listener, address) =
            listen(rule.local).map_err(|error| rule.cannot_listen("TCP", &error))?;
        bound.push(("tcp", address, &rule.target));
        ports.spawn(accept(listener, lane(rule)));
    }
    for rule in &args.udp {
        let failed = |error| rule.cannot_listen("UDP", &error);
        let socket = UdpSocket::bind(rule.local).await.map_err(failed)?;
        bound.push(("udp", socket.local_addr().map_err(failed)?, &rule.target));
        ports.spawn(udp::dispatch(socket, lane(rule)));
    }

    let connection = uplink.connect().await?;
    for (_, _, target) in &bound {
        opener.check(target).await?;
    }
    announce(&bound, &connection)?;
    Err(uplink.maintain().await)
}

fn announce(bound: &[(&str, SocketAddr, &Target)], connection: &Connection) -> Result<()> {
    let mut forwards = Vec::new();
    for (protocol, address, target) in bound {
        let name = protocol.to_uppercase();
        console::note(format_args!("listening on {address} ({name} to {target})"));
        forwards
            .push(json!({ "protocol": protocol, "listen": address, "target": target.to_string() }));
    }
    console::json(&json!({
        "ok": true,
        "listen": bound.iter().map(|(_, address, _)| address).collect::<Vec<_>>(),
        "forwards": forwards,
        "transport": transport::name(connection),
        "plugins": Usage::of(connection).plugins,
    }))
}

/// The way from one local port to its target.
struct Lane {
    target: Target,
    opener: Opener,
    status: Arc<Status>,
}

impl Lane {
    /// Tells the user of a failure.
    async fn open(&self, wish: Wish<'_>) -> Option<(Tunnel, Connection)> {
        let opened = timeout(limits::TUNNEL_PATIENCE, self.opener.open(wish)).await;
        let opened = opened.unwrap_or_else(|_| {
            let message = format!(
                "{} opened no tunnel to {} in time; check the network and the server",
                self.opener.server, self.target
            );
            Err(Error::new(Kind::Timeout, message))
        });
        opened.inspect_err(|error| self.status.warn(error)).ok()
    }
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(limits::TUNNELS_PER_CONNECTION)?, address))
}

async fn accept(listener: TcpListener, lane: Arc<Lane>) {
    let places = Arc::new(Semaphore::new(limits::TUNNELS_PER_CONNECTION as usize));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely; trying at once would spin.
            sleep(limits::MIN_BACKOFF).await;
            continue;
        };
        let lane = lane.clone();
        tokio::spawn(async move {
            if let Err(error) = carry(stream, &lane).await {
                console::detail(format_args!("{peer} to {}: {error}", lane.target));
            }
            drop(place);
        });
    }
}

async fn carry(stream: TcpStream, lane: &Lane) -> io::Result<()> {
    let stream = Guarded::new(stream)?;
    match lane.open(Wish::Tcp(&lane.target)).await {
        Some((tunnel, _)) => stream.splice(tunnel).await,
        None => Ok(()),
    }
}
