//! The `serve` command.

mod conditions;
mod download;
mod hello;
pub(crate) mod host;
mod listing;
mod places;
mod reload;
mod secrets;
mod site;
mod tcp;
mod upload;

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::host::Host;
use self::secrets::Secrets;
use self::site::{Service, Site};
use crate::args::ServeArgs;
use crate::error::{Error, Result};
use crate::signals::Stop;
use crate::{console, files, limits};

pub(crate) async fn run(args: ServeArgs) -> Result<()> {
    if args.upload && !host::needs_credentials(&args.server, &args.common) {
        return Err(Error::usage(
            "--upload would let anyone write here; add --token-file (see `ebbtide token`) or --client-ca",
        ));
    }
    files::raise_open_limit();
    let root = args.dir.as_deref().map(files::folder::open).transpose()?;
    let mut stop = Stop::listen()?;
    let mut host = Host::start(&args.server, &args.common, |config| {
        config.alpn(&[ebbtide_h3::ALPN]).early_data(args.early_data);
    })?;
    let secrets = Secrets::new(&args.server, &args.common);
    let service = Service(Arc::new(Site::new(
        root,
        secrets,
        host.credentials.clone(),
        args.upload,
    )));
    let listeners = std::mem::take(&mut host.listeners)
        .into_iter()
        .map(|listener| {
            host.endpoint.prepare_tcp_listener(&listener);
            TcpListener::from_std(listener)
                .map_err(|error| Error::io("cannot listen on TCP", &error))
        });
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    host.announce(|address| format!("get -r https://{address}/"))?;

    let http3 = ebbtide_h3::Server::default();
    let draining = CancellationToken::new();
    let tcp = tcp::Server::new(
        host.tls.clone(),
        host.endpoint.clone(),
        service,
        draining.clone(),
    );
    let serving = async {
        let over_tcp = join_all(listeners.into_iter().map(|listener| tcp.serve(listener)));
        tokio::join!(tcp.serve_http3(&http3), over_tcp)
    };
    let giving_up = async {
        stop.requested().await;
        console::note("finishing the requests under way; signal again to stop at once");
        http3.shutdown();
        draining.cancel();
        if tokio::time::timeout(limits::DRAIN_TIMEOUT, stop.requested())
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
    Ok(())
}
