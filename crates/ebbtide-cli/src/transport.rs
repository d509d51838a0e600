//! Turns the flags that tune QUIC and TCPLS into the library's configuration.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use ebbtide::congestion::Algorithm;
use ebbtide::psp::Status;
use ebbtide::{Carrier, ConfigError, Connection, Endpoint, Side, TransportConfig, VarInt, tcpls};

use crate::args::{CommonArgs, CongestionChoice, name_of};
use crate::error::{Error, Result};
use crate::{console, limits};

pub(crate) fn config(args: &CommonArgs) -> Result<TransportConfig> {
    let mut config = TransportConfig::default();
    config.congestion(match args.cc {
        CongestionChoice::Cubic => Algorithm::Cubic,
        CongestionChoice::Bbr => Algorithm::Bbr,
        CongestionChoice::Reno => Algorithm::NewReno,
    });
    config.scheduler(args.scheduler).tcpls(tcpls_config(args));
    config.crypto_backend(args.crypto_backend.into());
    if let Some(bytes) = args.max_udp_payload {
        config.max_udp_payload(bytes);
    }
    #[cfg(feature = "plugins")]
    crate::plugin::install(&args.plugin, &mut config)?;
    #[cfg(feature = "plugins")]
    crate::trust::install(args, &mut config)?;
    if let Some(folder) = args.qlog.clone().or_else(|| path_from_env("QLOGDIR")) {
        fs::create_dir_all(&folder).map_err(|error| Error::file("create", &folder, &error))?;
        config.qlog(move |side, id| {
            let side = match side {
                Side::Client => "client",
                Side::Server => "server",
            };
            open_trace(folder.join(format!("{id}_{side}.sqlog")))
        });
    }
    Ok(config)
}

fn tcpls_config(
    CommonArgs {
        cc, tcpls: args, ..
    }: &CommonArgs,
) -> tcpls::Config {
    let mut config = tcpls::Config::default();
    config
        .congestion(Some(&name_of(*cc)))
        .user_timeout(args.user_timeout)
        .failover(!args.no_failover)
        .fast_open(args.fast_open);
    for hash in &args.trust_ebpf {
        config.trust_program(*hash);
    }
    if let Some(bytes) = args.record_size {
        config.record_size(bytes);
    }
    config
}

/// What `--transport` calls the one that a connection uses.
pub(crate) fn name(connection: &Connection) -> String {
    match connection.carrier() {
        Carrier::Quic if connection.psp_status() == Status::Active => "psp".into(),
        Carrier::Quic => connection.version().to_string(),
        carrier => carrier.to_string(),
    }
}

pub(crate) fn refused(error: ConfigError) -> Error {
    Error::usage(format!(
        "QUIC cannot use these settings: {error}; see --help"
    ))
}

pub(crate) fn path_from_env(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn open_trace(path: PathBuf) -> Option<Box<dyn Write + Send>> {
    match File::create(&path) {
        Ok(file) => Some(Box::new(BufWriter::new(file))),
        Err(error) => {
            console::warn(Error::file("create", &path, &error));
            None
        }
    }
}

/// Tells every peer that this end is leaving, without waiting long.
pub(crate) async fn close(endpoint: &Endpoint, code: VarInt) {
    endpoint.close(code, b"");
    // A peer that misses the news times out instead.
    let _ = tokio::time::timeout(limits::CLOSE_TIMEOUT, endpoint.wait_idle()).await;
}
