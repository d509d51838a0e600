//! What a TCPLS connection can do that a QUIC connection cannot.

use std::sync::Arc;

use ebbtide_proto::internal::tcpls::Session;
use ebbtide_proto::{self as proto, Carrier};

use super::{Notice, OptionError, PathDetails, TcpOption};
use crate::carrier::Core;
use crate::shared::{ConnectionShared, ConnectionState, Topic};
use crate::{
    Connection, ConnectionError, MigrateError, PathError, PathHealth, PathId, PathOptions, now,
};

impl Connection {
    /// What carries the streams. TCPLS may turn into plain TLS until the handshake completes.
    pub fn carrier(&self) -> Carrier {
        match &self.shared().lock().proto {
            Core::Quic(_) => Carrier::Quic,
            Core::Tcp(tcp) => tcp.session.carrier(),
        }
    }

    /// The controls that only TCPLS has, if that is the carrier.
    pub fn tcpls(&self) -> Option<Tcpls> {
        (self.carrier() == Carrier::Tcpls).then(|| Tcpls(self.shared().clone()))
    }
}

/// The controls of a TCPLS connection. They do not keep it open.
///
/// ```
/// # async fn example(connection: ebbtide::Connection) -> Result<(), Box<dyn std::error::Error>> {
/// use ebbtide::tcpls::{Notice, TcpOption};
///
/// let controls = connection.tcpls().ok_or("not over TCPLS")?;
/// controls.send_option(&TcpOption::Congestion("bbr".into())).await?;
/// while let Ok(notice) = controls.notice().await {
///     if let Notice::Lost(path, why) = notice {
///         eprintln!("path {path} has lost its TCP connection: {why}");
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Tcpls(Arc<ConnectionShared>);

impl Tcpls {
    /// The next thing that has happened to the TCP connections. Each notice goes to one caller, and
    /// the newest 64 are kept.
    ///
    /// Cancel safe: no notice is lost.
    pub async fn notice(&self) -> Result<Notice, ConnectionError> {
        self.wait_for(Session::poll_notice).await
    }

    /// Switches [failover](super::Config::failover) on or off, at both ends. Data that was sent while
    /// it was off stays at risk until it has been acknowledged.
    pub fn set_failover(&self, enabled: bool) {
        self.update(|session| session.set_failover(now(), enabled));
    }

    /// Whether the connection outlives the loss of a TCP connection.
    pub fn has_failover(&self) -> bool {
        self.0.lock().proto.tcp().session.has_failover()
    }

    /// Changes the [size of the records](super::Config::record_size) that we send.
    pub fn set_record_size(&self, bytes: usize) {
        self.update(|session| session.set_record_size(bytes));
    }

    /// Asks the peer to apply an option, and waits until it has done so or has said why not.
    ///
    /// If this is cancelled after the handshake, the option is still sent.
    pub async fn send_option(&self, option: &TcpOption) -> Result<(), OptionError> {
        let established = self.wait_for(|session| (!session.is_handshaking()).then_some(()));
        established.await.map_err(|_| OptionError::Unavailable)?;
        let id = self.update(|session| session.send_option(now(), option))?;
        let answer = self.wait_for(|session| session.take_answer(id)).await;
        answer.unwrap_or(Err(OptionError::Unavailable))
    }

    /// What is known of a path's TCP connection, while it has one.
    pub fn path_details(&self, path: PathId) -> Option<PathDetails> {
        self.0.lock().proto.tcp().session.path_details(path)
    }

    /// Times an echo on a path, and has both kernels say how they see its connection now.
    ///
    /// Cancel safe.
    pub async fn probe(&self, path: PathId) -> Result<PathDetails, PathError> {
        let before = self.0.update(|state| {
            state.check_open()?;
            let session = &mut state.proto.tcp().session;
            let before = session.path_details(path);
            match session.echo(path) {
                Ok(()) | Err(proto::PathError::NotReady) => before.ok_or(PathError::Unreachable),
                Err(error) => Err(PathError::from_core(error)),
            }
        })?;
        let answered = |session: &mut Session| match session.path_details(path) {
            Some(details) if details.echoes > before.echoes => Some(Ok(details)),
            _ if session.awaits_echo(path) => None,
            _ => session
                .close_reason()
                .is_none()
                .then_some(Err(PathError::Unreachable)),
        };
        self.wait_for(answered).await?
    }

    /// Moves a client to another interface or address, once the server has answered there. Both
    /// paths carry data until the new one is up to speed, and the old one then closes.
    ///
    /// If this is cancelled, a move that has begun still goes ahead.
    pub async fn migrate(&self, to: &PathOptions) -> Result<PathId, MigrateError> {
        migrate(&self.0, to).await
    }

    fn update<T>(&self, change: impl FnOnce(&mut Session) -> T) -> T {
        self.0
            .update(|state| change(&mut state.proto.tcp().session))
    }

    async fn wait_for<T>(
        &self,
        mut attempt: impl FnMut(&mut Session) -> Option<T>,
    ) -> Result<T, ConnectionError> {
        let attempt = |state: &mut ConnectionState| attempt(&mut state.proto.tcp().session);
        self.0.wait_for(Topic::Lifecycle, attempt).await
    }
}

impl std::fmt::Debug for Tcpls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.lock().proto.fmt(f)
    }
}

pub(crate) async fn migrate(
    connection: &Arc<ConnectionShared>,
    to: &PathOptions,
) -> Result<PathId, MigrateError> {
    let remote = to.remotes(&crate::path::known_remotes(connection))[0];
    let source = to
        .source_for(remote)
        .map_err(|error| MigrateError::Socket(error.into()))?;
    let addresses = proto::Addresses {
        local: (source, 0).into(),
        remote,
    };
    let start = |state: &mut ConnectionState| {
        let tcp = state.proto.tcp();
        match tcp.session.migrate(now(), addresses) {
            Ok(id) => {
                tcp.add_route(id, to);
                Some(Ok(id))
            }
            Err(proto::MigrateError::NotReady | proto::MigrateError::Closed) => None,
            Err(proto::MigrateError::Unreachable) => Some(Err(MigrateError::Unreachable)),
            Err(_) => Some(Err(MigrateError::NotAllowed)),
        }
    };
    let id = connection.wait_for(Topic::Lifecycle, start).await??;
    connection.update(|_| ());
    let arrived = |state: &mut ConnectionState| {
        state.check_open().ok()?;
        match state.proto.paths().iter().find(|path| path.id == id) {
            Some(path) => (path.health != PathHealth::Validating).then_some(Ok(id)),
            None => Some(Err(MigrateError::Unreachable)),
        }
    };
    connection.wait_for(Topic::Lifecycle, arrived).await?
}
