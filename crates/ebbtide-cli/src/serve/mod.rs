//! The `serve` command.

mod conditions;
mod download;
mod hello;
pub(crate) mod host;
mod listing;
mod metrics;
mod operations;
mod places;
mod reload;
mod secrets;
mod site;
mod targets;
mod tcp;
mod ticket_keys;
mod tunnels;
mod upload;
mod workers;

use std::sync::Arc;

use ebbtide::TransportConfig;

use self::host::Host;
pub(crate) use self::operations::OperationsArgs;
use self::secrets::Secrets;
use self::site::{Service, Site};
pub(crate) use self::tunnels::Tunnels;
use crate::args::ServeArgs;
use crate::error::{Error, Result};
use crate::signals::Stop;
use crate::tunnel::{self, Status, Target};
use crate::{console, files, limits, vpn};

pub(crate) async fn run(args: ServeArgs) -> Result<()> {
    if args.upload && !host::needs_credentials(&args.server, &args.common) {
        return Err(Error::usage(
            "--upload would let anyone write here; add --token-file (see `ebbtide token`) or --client-ca",
        ));
    }
    if !args.allow.is_empty() && !host::needs_credentials(&args.server, &args.common) {
        return Err(Error::usage(
            "--allow would let anyone reach its targets; add --token-file (see `ebbtide token`) or --client-ca",
        ));
    }
    if args.early_data && args.server.operations.ticket_key.is_some() {
        return Err(Error::usage(
            "--early-data needs tickets that work once, and those of --ticket-key could be replayed to \
             every server; drop one of the two",
        ));
    }
    let tunnels = Tunnels::new(args.allow.clone(), None, Status::listen()?);
    host_site(args, tunnels).await
}

/// Serves until a signal says to stop.
pub(crate) async fn host_site(args: ServeArgs, tunnels: Tunnels) -> Result<()> {
    files::raise_open_limit();
    let root = args.dir.as_deref().map(files::folder::open).transpose()?;
    let mut stop = Stop::listen()?;
    let (has_tunnels, has_vpn) = (tunnels.are_offered(), tunnels.hub.is_some());
    let (draining, status) = (tunnels.draining.clone(), tunnels.status.clone());
    let tune = |transport: &mut TransportConfig| {
        if has_tunnels {
            tunnel::tune(transport.max_concurrent_bidi_streams(limits::TUNNELS_PER_CONNECTION));
        }
        if has_vpn {
            vpn::tune(transport, &args.common);
        }
    };
    let mut host = Host::start_tuned(&args.server, &args.common, tune, |config| {
        config.alpn(&[ebbtide_h3::ALPN]).early_data(args.early_data);
    })?;
    let secrets = Secrets::new(&args.server, &args.common);
    let service = Service(Arc::new(Site::new(
        root,
        secrets,
        host.credentials.clone(),
        args.upload,
        tunnels,
    )));
    let mut settings = ebbtide_h3::Config::default();
    settings.extended_connect(has_tunnels);
    let http3 = ebbtide_h3::Server::new(settings);
    let operations = &args.server.operations;
    let places =
        (operations.max_tcp_connections).map_or(limits::TCP_CONNECTIONS, |most| most as usize);
    let ports = tcp::Ports::new(host.tls.clone(), service, draining.clone(), places);
    let serving = host.spawn(|endpoint, listeners| ports.serve(&http3, endpoint, listeners))?;
    drop(ports);
    host.announce(|address| match (&args.dir, args.allow.first()) {
        _ if has_vpn => format!("vpn https://{address}"),
        (None, Some(target)) => format!(
            "forward https://{address} -L {}:{target}",
            local_port(target)
        ),
        _ => format!("get -r https://{address}/"),
    })?;

    let giving_up = async {
        stop.requested().await;
        console::note("finishing the requests under way; signal again to stop at once");
        http3.shutdown();
        draining.cancel();
        host.draining.cancel();
        if tokio::time::timeout(operations.drain_timeout(), stop.requested())
            .await
            .is_err()
        {
            console::warn("some requests were still under way, and have been cut off");
        }
    };
    tokio::select! {
        _ = serving => {}
        () = giving_up => {}
    }
    host.close(ebbtide_h3::Code::NO_ERROR.into()).await;
    status.report_drops();
    Ok(())
}

/// A port to suggest that recalls the target's, and that needs no privileges.
fn local_port(target: &Target) -> u16 {
    match target.0.port {
        port @ ..1024 => 8000 + port,
        port => port,
    }
}
