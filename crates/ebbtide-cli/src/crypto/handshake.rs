//! Time to first byte, flights and sizes, by key exchange and by signature algorithm.

use std::time::{Duration, Instant};

use ebbtide::{Cipher, ClientConfig};
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use serde::Serialize;

use super::estimate::Estimate;
use super::flights::Flights;
use super::goodput::ETHERNET;
use super::rig::{Rig, Transport, failed};
use super::{CryptoArgs, Subject};
use crate::console;
use crate::error::Result;
use crate::perf::DONE;
use crate::protocol::BoxError;
use crate::tls::algorithms::{Group, KeyKind};
use crate::tls::{Identity, parse_certificate};

/// Enough for a server's whole initial window, beyond which padding gains nothing.
const PADDING: u16 = 4800;
/// The time after which one algorithm's rounds are cut short.
const ROW_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) level: u8,
    /// From the call to connect until the one byte of a response has been read.
    pub(super) quic_first_byte_ms: Estimate,
    pub(super) tcpls_first_byte_ms: Estimate,
    #[serde(flatten)]
    pub(super) flights: Flights,
    pub(super) padded_round_trips: u32,
    #[serde(flatten)]
    pub(super) sizes: Sizes,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub(super) enum Sizes {
    KeyExchange {
        client_share_bytes: usize,
        server_share_bytes: usize,
    },
    Signature {
        public_key_bytes: usize,
        signature_bytes: usize,
        certificate_bytes: usize,
    },
}

/// With an ECDSA P-256 certificate.
pub(super) async fn key_exchanges(
    args: &CryptoArgs,
    groups: &[Subject<Group>],
) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if groups.is_empty() {
        return Ok(rows);
    }
    let rig = Rig::new(
        &Identity::temporary()?,
        args.crypto_backend.into(),
        ETHERNET,
    )?;
    for &(group, level) in groups {
        let row = measure(
            args,
            &rig,
            Some(group.value),
            (group.name, level),
            shares(&[group.value])?,
        );
        rows.push(row.await.map_err(|error| failed(group.name, error))?);
        if group.value.name() == X25519MLKEM768.name() {
            // The same exchange, after the default hello.
            let sizes = shares(&[X25519MLKEM768, X25519, SECP256R1, SECP384R1])?;
            let row = measure(args, &rig, None, ("default", level), sizes).await;
            rows.push(row.map_err(|error| failed(group.name, error))?);
        }
    }
    Ok(rows)
}

/// The sizes if the client sends a share for each of `groups`, and the server picks the first.
fn shares(groups: &[Group]) -> Result<Sizes> {
    let failed = |error: rustls::Error| failed("a key exchange", error);
    let started: Result<Vec<_>, _> = groups.iter().map(|group| group.start()).collect();
    let started = started.map_err(failed)?;
    let answer = groups[0].start_and_complete(started[0].pub_key());
    Ok(Sizes::KeyExchange {
        client_share_bytes: started.iter().map(|it| it.pub_key().len()).sum(),
        server_share_bytes: answer.map_err(failed)?.pub_key.len(),
    })
}

/// With X25519, and one self-signed certificate.
pub(super) async fn signatures(args: &CryptoArgs, kinds: &[Subject<KeyKind>]) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for &(kind, level) in kinds {
        let identity = Identity::temporary_with(kind.value)?;
        let rig = Rig::new(&identity, args.crypto_backend.into(), ETHERNET)?;
        let der = &identity.key.cert[0];
        let certificate = parse_certificate(der).expect("an identity's certificate parses");
        let sizes = Sizes::Signature {
            public_key_bytes: certificate.public_key().subject_public_key.data.len(),
            signature_bytes: certificate.signature_value.data.len(),
            certificate_bytes: der.len(),
        };
        let row = measure(args, &rig, Some(X25519), (kind.name, level), sizes).await;
        rows.push(row.map_err(|error| failed(kind.name, error))?);
    }
    Ok(rows)
}

async fn measure(
    args: &CryptoArgs,
    rig: &Rig,
    group: Option<Group>,
    (name, level): (&'static str, u8),
    sizes: Sizes,
) -> Result<Row, BoxError> {
    const LEAST_ROUNDS: u16 = 3;
    console::detail(format_args!("handshakes with {name}"));
    // A new one each time, which remembers nothing of the server.
    let client = |transport| rig.client(transport, Cipher::Aes128, group);
    let (start, mut times) = (Instant::now(), Vec::new());
    for round in 0..args.rounds {
        if round >= LEAST_ROUNDS && start.elapsed() > ROW_TIME {
            break;
        }
        times.push([
            first_byte(rig, client(Transport::V1)?).await?,
            first_byte(rig, client(Transport::Tcpls)?).await?,
        ]);
    }
    let flights = Flights::count(&client(Transport::V1)?, &rig.server_config)?;
    let padded = match flights.round_trips {
        1 => flights,
        _ => Flights::count(
            client(Transport::V1)?.pad_first_flight(PADDING),
            &rig.server_config,
        )?,
    };
    Ok(Row {
        name,
        level,
        quic_first_byte_ms: Estimate::of(times.iter().map(|[quic, _]| *quic)),
        tcpls_first_byte_ms: Estimate::of(times.iter().map(|[_, tcpls]| *tcpls)),
        flights,
        padded_round_trips: padded.round_trips,
        sizes,
    })
}

/// In milliseconds.
async fn first_byte(rig: &Rig, config: ClientConfig) -> Result<f64, BoxError> {
    let start = Instant::now();
    let (connection, mut recv) = rig.request(config, 1).await?;
    recv.read_exact(&mut [0]).await?;
    let time = start.elapsed();
    connection.close(DONE, b"");
    // Both ends clear up before the next is timed.
    tokio::time::sleep(Duration::from_millis(1)).await;
    Ok(time.as_micros() as f64 / 1000.0)
}
