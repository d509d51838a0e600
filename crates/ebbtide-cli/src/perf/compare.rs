//! A bare `perf`: each transport in turn, against a server on a second thread.

use serde_json::json;

use super::client::{Load, measure};
use super::{ALPN, LocalServer, table};
use crate::args::{ClientArgs, CommonArgs, PerfArgs, TransportChoice};
use crate::client::Origin;
use crate::client::dial::Dialer;
use crate::error::{Error, Result};
use crate::serve::host::{Credentials, quic_config};
use crate::signals::Stop;
use crate::tls::{self, Identity};
use crate::{console, tuning};

pub(super) async fn run(args: &PerfArgs, stop: &mut Stop) -> Result<()> {
    let CommonArgs {
        cert, token_file, ..
    } = &args.common;
    let ClientArgs {
        pin,
        cacert,
        insecure,
        ..
    } = &args.client;
    if cert.is_some() || token_file.is_some() || cacert.is_some() || *insecure || !pin.is_empty() {
        return Err(Error::usage(
            "a bare `perf` makes its own credentials; give HOST:PORT, or add --serve",
        ));
    }
    let transports = match args.client.transport {
        TransportChoice::Auto => vec![
            TransportChoice::V1,
            TransportChoice::V2,
            TransportChoice::Reverso,
            TransportChoice::Tcpls,
        ],
        named => vec![named],
    };
    let credentials = Credentials::fixed(Identity::temporary()?);
    let tls = tls::server_config(credentials.clone(), None, &args.common)?;
    let server = LocalServer::start(quic_config(tls, &args.common)?, credentials.clone(), None)?;
    let origin = Origin {
        host: server.address.ip().to_string(),
        port: server.address.port(),
    };
    let load = Load::new(args, tuning::PERF_COMPARISON_TIME);
    console::note("measuring over loopback, with one thread at each end");

    let mut results = Vec::new();
    for transport in transports {
        let client = ClientArgs {
            pin: vec![credentials.pin()],
            transport,
            ..args.client.clone()
        };
        let report = measure(
            &Dialer::new(&client, &args.common, ALPN)?,
            &origin,
            load,
            stop,
        )
        .await;
        if let Some(error) = report.error {
            return Err(error);
        }
        results.push(report);
    }
    console::result(&table(&results), &json!({ "ok": true, "results": results }))
}
