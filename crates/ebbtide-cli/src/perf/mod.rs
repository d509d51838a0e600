//! The `perf` command, which speaks draft-banks-quic-performance.
//!
//! A client opens a stream, writes the size of the response that it wants as eight bytes, uploads
//! what it likes and finishes. The server drains that, and then sends the response.
//!
//! The draft has no credentials. A token goes first, as the upload of a unidirectional stream that
//! asks for nothing, so that a server which needs none just drains it.

mod client;
mod compare;
mod local;
mod server;

use std::sync::LazyLock;

use bytes::Bytes;
use ebbtide::VarInt;

use self::client::Load;
pub(crate) use self::local::LocalServer;
use crate::args::{PerfArgs, ServerArgs};
use crate::client::dial::Dialer;
use crate::client::report::Report;
use crate::error::{Error, Result};
use crate::signals::Stop;
use crate::{console, tuning, units};

pub(crate) const ALPN: &[u8] = b"perf";
pub(crate) const DONE: VarInt = VarInt::from_u32(0);
const UNAUTHORIZED: VarInt = VarInt::from_u32(401);

pub(crate) async fn run(args: PerfArgs) -> Result<()> {
    if args.serve {
        return server::run(&args).await;
    }
    if args.server != ServerArgs::default() {
        return Err(Error::usage(
            "--listen, --client-ca and --public are for the server; add --serve",
        ));
    }
    if args.time.is_some_and(|time| time.is_zero()) {
        return Err(Error::usage(
            "--time 0 would measure nothing; give a longer time",
        ));
    }
    let mut stop = Stop::listen()?;
    let Some(address) = &args.address else {
        return compare::run(&args, &mut stop).await;
    };
    let dialer = Dialer::new(&args.client, &args.common, ALPN)?;
    let load = Load::new(&args, tuning::PERF_TIME);
    let report = client::measure(&dialer, &address.origin, load, &mut stop).await;
    if let Some(error) = &report.error {
        console::json(&report)?;
        return Err(error.clone());
    }
    console::result(&table(std::slice::from_ref(&report)), &report)
}

/// The next piece of a payload that has `remaining` bytes to go. All pieces share one buffer.
fn payload(remaining: u64) -> Bytes {
    // Not zeros: untouched zero pages are all one page to the CPU's cache, unlike any real data.
    static BUFFER: LazyLock<&[u8]> = LazyLock::new(|| vec![0xeb; tuning::PERF_CHUNK].leak());
    Bytes::from_static(&BUFFER[..remaining.min(tuning::PERF_CHUNK as u64) as usize])
}

fn table(reports: &[Report]) -> String {
    let row = |[
        transport,
        cipher,
        goodput,
        moved,
        seconds,
        copied,
        payload,
        rtt,
    ]: [&str; 8]| {
        format!(
            "{transport:<10} {cipher:<8} {goodput:>13} {moved:>11} {seconds:>8} {copied:>7} {payload:>11} {rtt:>10}"
        )
    };
    let mut rows = vec![row([
        "transport",
        "cipher",
        "goodput",
        "moved",
        "seconds",
        "copied",
        "UDP payload",
        "RTT",
    ])];
    for Report {
        usage,
        bytes,
        seconds,
        bits_per_second,
        ..
    } in reports
    {
        let path = usage.paths.first();
        rows.push(row([
            usage.transport.as_deref().unwrap_or_default(),
            usage.cipher.as_deref().unwrap_or_default(),
            &units::rate(*bits_per_second),
            &units::size(*bytes),
            &format!("{seconds:.2}"),
            &format!(
                "{:.1}%",
                100.0 * usage.bytes_copied as f64 / (*bytes).max(1) as f64
            ),
            &path
                .and_then(|path| path.udp_payload)
                .map(|bytes| bytes.to_string())
                .unwrap_or_default(),
            &path
                .map(|path| format!("{:.2} ms", path.rtt_ms))
                .unwrap_or_default(),
        ]));
        for path in usage.paths.iter().filter(|_| usage.paths.len() > 1) {
            let (local, remote, size) = (path.local, path.remote, units::size(path.bytes));
            rows.push(format!(
                "  {local} to {remote}: {size}, {:.2} ms",
                path.rtt_ms
            ));
        }
    }
    rows.join("\n")
}
