//! `--metrics`: a server's figures in Prometheus's text format, and whether it takes clients.

use std::convert::Infallible;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbtide::{Endpoint, EndpointStats};
use http::{Method, Request, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use socket2::Type;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::host;
use super::site::{Response, content};
use crate::error::{Error, Kind, Result};
use crate::files::blocking;
use crate::limits;

/// By the first digit of their status.
static RESPONSES: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];

pub(super) fn count_response(status: StatusCode) {
    if let Some(count) = RESPONSES.get(usize::from(status.as_u16() / 100 - 1)) {
        count.fetch_add(1, Relaxed);
    }
}

/// Starts to answer at `address`, and returns where that is.
pub(super) fn listen(
    address: SocketAddr,
    endpoint: Endpoint,
    draining: CancellationToken,
) -> Result<SocketAddr> {
    let listening = host::open(address, Type::STREAM, false)
        .and_then(|socket| TcpListener::from_std(socket.into()))
        .and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = listening.map_err(|error| {
        let message = format!("cannot listen on {address}: {error}; give --metrics a free port");
        Error::new(Kind::Listen, message)
    })?;
    let places = Arc::new(Semaphore::new(limits::METRICS_CONNECTIONS));
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(limits::MIN_BACKOFF).await;
                continue;
            };
            let Ok(place) = places.clone().try_acquire_owned() else {
                continue;
            };
            let (endpoint, draining) = (endpoint.clone(), draining.clone());
            let service = hyper::service::service_fn(move |request| {
                answer(request, endpoint.clone(), draining.is_cancelled())
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                // A scraper that fails tries again by itself.
                let _ = timeout(limits::CONNECT_TIMEOUT, connection).await;
                drop(place);
            });
        }
    });
    Ok(address)
}

async fn answer(
    request: Request<hyper::body::Incoming>,
    endpoint: Endpoint,
    draining: bool,
) -> Result<Response, Infallible> {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let (status, text) = match request.uri().path() {
        "/metrics" if is_read => {
            // Visiting every connection would hold up the first shard's.
            let page = render(&blocking(move || endpoint.stats()).await, draining);
            return Ok(content(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                page.into(),
            ));
        }
        "/ready" if is_read && draining => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        "/ready" if is_read => (StatusCode::OK, "ready\n"),
        _ => (StatusCode::NOT_FOUND, "GET /metrics or /ready\n"),
    };
    Ok(content(status, "text/plain; charset=utf-8", text.into()))
}

/// Scripts rely on these names.
fn render(stats: &EndpointStats, draining: bool) -> String {
    #[rustfmt::skip]
    let figures = [
        ("connections", stats.connections, "Connections, handshakes included."),
        ("handshakes", stats.handshakes, "Handshakes under way."),
        ("buffer_memory_bytes", stats.buffer_memory, "What the buffers of all connections hold."),
        ("draining", draining.into(), "1 once the server has been told to stop."),
        ("connections_accepted_total", stats.accepted, "Clients that completed a handshake."),
        ("connections_resumed_total", stats.resumed, "Clients that resumed a TLS session."),
        ("connections_shed_total", stats.shed, "Connections closed for lack of buffer memory."),
        ("handshakes_failed_total", stats.failed_handshakes, "Handshakes that never completed."),
        ("refusals_total", stats.refused, "Refusals, at a cap or while draining."),
        ("retries_total", stats.retries, "Retry packets sent."),
        ("stateless_resets_total", stats.stateless_resets, "Stateless resets sent."),
        ("stray_batches_total", stats.strays, "Batches handed from one thread to another."),
        ("migrations_total", stats.migrations, "Changes of address."),
        ("stream_sent_bytes_total", stats.stream_bytes_sent, "Stream bytes sent, each counted once."),
        ("stream_resent_bytes_total", stats.stream_bytes_resent, "Stream bytes sent again."),
        ("stream_received_bytes_total", stats.stream_bytes_received, "Stream bytes received."),
        ("packets_sent_total", stats.packets_sent, "Packets and TCPLS records sent."),
        ("packets_received_total", stats.packets_received, "Packets and TCPLS records received."),
        ("packets_lost_total", stats.packets_lost, "Packets declared lost."),
    ];
    let mut page = String::new();
    let mut family = |name: &str, help: &str, samples: &[(String, u64)]| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        _ = writeln!(
            page,
            "# HELP ebbtide_{name} {help}\n# TYPE ebbtide_{name} {kind}"
        );
        for (labels, value) in samples {
            _ = writeln!(page, "ebbtide_{name}{labels} {value}");
        }
    };
    for (name, value, help) in figures {
        family(name, help, &[(String::new(), value)]);
    }
    let classes = [2, 3, 4, 5].map(|digit| {
        let count = RESPONSES[digit - 1].load(Relaxed);
        (format!("{{status=\"{digit}xx\"}}"), count)
    });
    family(
        "http_responses_total",
        "Responses, over any transport.",
        &classes,
    );
    page
}
