//! Finds a server's addresses, and tries them in turn (RFC 8305).

use std::net::SocketAddr;

use ebbtide::internal::by_turns;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::client::Origin;
use crate::error::{Error, Kind, Result};
use crate::tuning;

/// The server's addresses, with the families taking turns (RFC 8305, section 4).
pub(crate) async fn resolve(server: &Origin) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((server.host.as_str(), server.port))
        .await
        .map_err(|error| {
            let message = format!(
                "cannot look up {}: {error}; check the host name",
                server.host
            );
            Error::new(Kind::Connect, message)
        })?;
    Ok(by_turns(found))
}

/// Starts an attempt on each way in turn, without waiting for the one before to fail.
pub(crate) fn staggered<W: Copy, F: Future>(
    ways: &[W],
    attempt: impl Fn(W) -> F,
) -> FuturesUnordered<impl Future<Output = F::Output>> {
    let delayed = |(way, turn): (&W, u32)| {
        let attempt = attempt(*way);
        async move {
            if turn > 0 {
                sleep(tuning::NEXT_ADDRESS_DELAY * turn).await;
            }
            attempt.await
        }
    };
    ways.iter().zip(0..).map(delayed).collect()
}
