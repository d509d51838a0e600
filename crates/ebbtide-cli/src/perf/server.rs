//! The server's side of `perf`.

use std::sync::Arc;

use ebbtide::{Connection, Endpoint, ReadError, RecvStream, SendStream};
use tokio::time::timeout;

use super::{ALPN, DONE, UNAUTHORIZED, payload};
use crate::args::PerfArgs;
use crate::error::Result;
use crate::protocol::BoxError;
use crate::serve::host::{Credentials, Host};
use crate::signals::Stop;
use crate::{console, limits};

pub(super) async fn run(args: &PerfArgs) -> Result<()> {
    let mut stop = Stop::listen()?;
    let mut host = Host::start(&args.server, &args.common, |config| {
        config.alpn(&[ALPN]);
    })?;
    let credentials = host.credentials.clone();
    let serving = host.spawn(|endpoint, listeners| {
        for listener in listeners {
            endpoint.listen_tcp(listener)?;
        }
        let credentials = credentials.clone();
        Ok(async move { serve(&endpoint, credentials).await })
    })?;
    host.announce(|address| format!("perf {address}"))?;
    tokio::select! {
        _ = serving => {}
        () = stop.requested() => {}
    }
    host.close(DONE).await;
    Ok(())
}

pub(super) async fn serve(endpoint: &Endpoint, credentials: Arc<Credentials>) {
    while let Some(incoming) = endpoint.accept().await {
        let (credentials, peer) = (credentials.clone(), incoming.remote_address());
        tokio::spawn(async move {
            let outcome = async { converse(incoming.await?, &credentials).await };
            if let Err(error) = outcome.await {
                console::detail(format_args!("{peer} {error}"));
            }
        });
    }
}

async fn converse(connection: Connection, credentials: &Credentials) -> Result<(), BoxError> {
    #[cfg(feature = "plugins")]
    if connection.carrier() != ebbtide::Carrier::Quic {
        crate::plugin::note_tcp();
    }
    if credentials.needs_token() {
        let token = timeout(limits::CONNECT_TIMEOUT, receive_token(&connection))
            .await
            .ok()
            .flatten();
        if !credentials.admits(token.as_deref()) {
            connection.close(UNAUTHORIZED, b"this server needs a valid token");
            return Err("gave no valid token".into());
        }
        #[cfg(feature = "plugins")]
        crate::trust::admit(&connection);
    }
    loop {
        // A stream that fails, as one does when its client has measured enough, concerns no other.
        tokio::select! {
            streams = connection.accept_bi() => {
                let (send, recv) = streams?;
                tokio::spawn(async move { respond(send, drain(recv).await?).await });
            }
            recv = connection.accept_uni() => {
                let (recv, connection) = (recv?, connection.clone());
                tokio::spawn(async move {
                    match drain(recv).await? {
                        0 => Ok(()),
                        size => respond(connection.open_uni().await?, size).await,
                    }
                });
            }
        }
    }
}

async fn receive_token(connection: &Connection) -> Option<Vec<u8>> {
    let mut recv = tokio::select! {
        biased;
        recv = connection.accept_uni() => recv.ok()?,
        _ = connection.accept_bi() => return None,
    };
    let request = recv
        .read_to_end(size_of::<u64>() + limits::TOKEN_BYTES)
        .await
        .ok()?;
    request.get(size_of::<u64>()..).map(Vec::from)
}

/// Reads a request to its end, and returns the size of the response that it asks for.
async fn drain(mut recv: RecvStream) -> Result<u64, ReadError> {
    let mut size = [0; 8];
    match recv.read_exact(&mut size).await {
        Err(ReadError::FinishedEarly) => return Ok(0),
        outcome => outcome?,
    }
    while recv.read_chunk(usize::MAX).await?.is_some() {}
    Ok(u64::from_be_bytes(size))
}

async fn respond(mut send: SendStream, mut remaining: u64) -> Result<(), BoxError> {
    while remaining > 0 {
        let chunk = payload(remaining);
        remaining -= chunk.len() as u64;
        send.write_chunk(chunk).await?;
    }
    Ok(send.finish()?)
}
