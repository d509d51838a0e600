//! The signals that the tool handles.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::{Error, Result};

/// SIGINT and SIGTERM, either of which asks the process to stop.
pub(crate) struct Stop {
    interrupt: Signal,
    terminate: Signal,
}

impl Stop {
    pub(crate) fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: listen(SignalKind::interrupt())?,
            terminate: listen(SignalKind::terminate())?,
        })
    }

    pub(crate) async fn requested(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

/// SIGHUP, which service managers send after renewing a certificate.
pub(crate) fn hangup() -> Result<Signal> {
    listen(SignalKind::hangup())
}

/// SIGUSR1, which asks how the tunnels are doing.
pub(crate) fn inquiry() -> Result<Signal> {
    listen(SignalKind::user_defined1())
}

/// Makes a write beyond `ulimit -f` fail with an error, where it would have killed the process.
pub(crate) fn survive_file_size_limit() -> Result<()> {
    // tokio keeps a handler installed for the life of the process.
    listen(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).map(drop)
}

fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Error::io("cannot handle signals", &error))
}
