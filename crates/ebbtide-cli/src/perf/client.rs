//! The client's side of `perf`. It counts only what is known to have arrived.

use std::sync::Arc;
use std::time::Duration;

use ebbtide::{Connection, ConnectionError};
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::{DONE, UNAUTHORIZED, payload};
use crate::args::PerfArgs;
use crate::client::Origin;
use crate::client::dial::Dialer;
use crate::client::fault::Fault;
use crate::client::progress::{Meter, Progress};
use crate::client::report::{Report, Usage};
use crate::error::{Error, Kind, Result};
use crate::protocol::BoxError;
use crate::signals::Stop;
use crate::token::Token;

/// The draft's size for a response without end.
const UNLIMITED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) struct Load {
    down: u64,
    up: u64,
    streams: u64,
    time: Option<Duration>,
}

impl Load {
    pub(super) fn new(args: &PerfArgs, default_time: Duration) -> Self {
        let streams = args.streams.into();
        match (args.down, args.up) {
            (None, None) => Self {
                down: UNLIMITED,
                up: 0,
                streams,
                time: args.time.or(Some(default_time)),
            },
            (down, up) => Self {
                down: down.unwrap_or(0),
                up: up.unwrap_or(0),
                streams,
                time: args.time,
            },
        }
    }

    /// The part of `total` that falls to one stream.
    fn share(&self, total: u64, stream: u64) -> u64 {
        match total {
            UNLIMITED => UNLIMITED,
            _ => total / self.streams + u64::from(stream < total % self.streams),
        }
    }
}

/// Times the transfer alone, from after the handshake.
pub(super) async fn measure(
    dialer: &Dialer,
    server: &Origin,
    load: Load,
    stop: &mut Stop,
) -> Report {
    let connected = tokio::select! {
        connected = dialer.first(server, async |addresses: &[_]| dialer.connection(server, addresses).await) => connected,
        () = stop.requested() => Err(Error::interrupted()),
    };
    let progress = Progress::new();
    let report = match connected {
        Err(error) => Report::new(&progress, Usage::default(), Some(error)),
        Ok(connection) => {
            let failure = tokio::select! {
                outcome = transfer(&connection, dialer.token.as_ref(), load, &progress) => {
                    outcome.err().map(|error| explain(server, &connection, &error))
                }
                limit = progress.stalled(dialer.patience.stall) => Some(Error::new(
                    Kind::Timeout,
                    format!("timed out after {} s without progress; check {server}", limit.as_secs_f64()),
                )),
                () = stop.requested() => Some(Error::interrupted()),
            };
            Report::new(&progress, Usage::of(&connection), failure)
        }
    };
    #[cfg(feature = "plugins")]
    if report.ok {
        crate::trust::settle().await;
    }
    dialer.close(DONE).await;
    report
}

async fn transfer(
    connection: &Connection,
    token: Option<&Token>,
    load: Load,
    progress: &Arc<Progress>,
) -> Result<(), BoxError> {
    if let Some(token) = token {
        let mut send = connection.open_uni().await?;
        send.write_all(&[&0u64.to_be_bytes(), token.as_bytes()].concat())
            .await?;
        send.finish()?;
        // No request may overtake it.
        send.stopped().await?;
    }
    let deadline = load.time.map(|time| Instant::now() + time);
    let meter = progress.meter(
        load.time
            .is_none()
            .then(|| load.down.saturating_add(load.up)),
    );
    let exchanges = (0..load.streams).map(|stream| {
        exchange(
            connection,
            load.share(load.up, stream),
            load.share(load.down, stream),
            deadline,
            &meter,
        )
    });
    exchanges
        .collect::<FuturesUnordered<_>>()
        .try_collect()
        .await
}

async fn exchange(
    connection: &Connection,
    up: u64,
    down: u64,
    deadline: Option<Instant>,
    meter: &Meter,
) -> Result<(), BoxError> {
    let mut time_is_up = std::pin::pin!(async {
        match deadline {
            Some(deadline) => sleep_until(deadline).await,
            None => std::future::pending().await,
        }
    });
    let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
    let (mut send, mut recv) = tokio::select! {
        streams = connection.open_bi() => streams?,
        () = &mut time_is_up => return Ok(()),
    };
    send.write_all(&down.to_be_bytes()).await?;
    let mut remaining = up;
    while remaining > 0 && !is_late() {
        let chunk = payload(remaining);
        let length = chunk.len();
        send.write_chunk(chunk).await?;
        remaining -= length as u64;
        meter.advance(length);
    }
    send.finish()?;
    if up > 0 && deadline.is_some() {
        // What has been counted must arrive before the clock stops, however late that is.
        send.stopped().await?;
    }

    let download = async {
        let mut received = 0;
        while let Some(chunk) = recv.read_chunk(usize::MAX).await? {
            received += chunk.len() as u64;
            meter.advance(chunk.len());
        }
        match received == down {
            true => Ok(()),
            false => Err(format!("it sent {received} bytes where {down} were asked for").into()),
        }
    };
    tokio::select! {
        outcome = download => outcome,
        () = time_is_up => Ok(()),
    }
}

fn explain(server: &Origin, connection: &Connection, error: &BoxError) -> Error {
    match connection.close_reason() {
        Some(ConnectionError::ApplicationClosed(close)) if close.error_code == UNAUTHORIZED => {
            Error::new(
                Kind::Unauthorized,
                format!("{server} needs a valid token; give --token-file one that it accepts"),
            )
        }
        Some(cause) => Fault::of_quic(server, &cause).into_error(),
        None => Error::new(
            Kind::Protocol,
            format!("the run with {server} failed: {error}; check the server"),
        ),
    }
}
