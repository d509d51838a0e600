//! Keeps one path open while interfaces and addresses come and go.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Type;

use super::{PathOptions, established, known_remotes, sockets, start};
use crate::shared::{ConnectionShared, Topic};
use crate::{PathError, PathHealth, PathId, PathStats, PathStatus, lock, migration, now};

/// How often the system is asked for the path's address. Each time costs a few system calls.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The pause after a path that got no answer, or that the peer closed.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The pause grows by the above with each failure in a row, up to this many times.
const LONGEST_PAUSE: u32 = 8;
/// The server's addresses that one path ever tries. A server could name anyone's, without end.
const REMOTES: usize = 9;

struct Keeper {
    connection: Arc<ConnectionShared>,
    options: PathOptions,
    current: Option<PathId>,
    /// Paths whose address has gone. The last of a connection stays until another has opened.
    outdated: Vec<PathId>,
    must_move: bool,
    /// The addresses that the server has had or announced, oldest first.
    remotes: Vec<SocketAddr>,
    /// Picks the remote address, so that each gets its turn.
    failures: u32,
    retry_at: Instant,
}

/// Ends only with an error.
pub(super) async fn keep(
    connection: Arc<ConnectionShared>,
    options: PathOptions,
    current: Option<PathId>,
) -> Result<std::convert::Infallible, PathError> {
    established(&connection).await?;
    let multipath = connection.lock().proto.is_multipath();
    if multipath && !connection.lock().proto.is_tcp() {
        // By the time that the path can open, no other may be left to carry its connection IDs.
        connection.update_supplied(|state| _ = state.proto.quic().prepare_paths(now()));
    }
    if let (Some(id), PathStatus::Backup, true) = (current, options.status, multipath) {
        // If the path has gone already, the next one opens as a backup.
        _ = connection.update(|state| state.proto.set_path_status(id, PathStatus::Backup));
    }
    let mut keeper = Keeper {
        connection: connection.clone(),
        options,
        current,
        outdated: Vec::new(),
        must_move: false,
        remotes: Vec::new(),
        failures: 0,
        retry_at: now(),
    };
    loop {
        let event = connection.next_event(Topic::Lifecycle);
        connection.lock().check_open()?;
        keeper.learn_remotes();
        match keeper.sole_path() {
            Some(path) => keeper.follow_by_migration(&path).await,
            _ if multipath => keeper.tend()?,
            _ => return Err(PathError::NotNegotiated),
        }
        _ = tokio::time::timeout(CHECK_INTERVAL, event).await;
    }
}

impl Keeper {
    fn learn_remotes(&mut self) {
        for remote in known_remotes(&self.connection) {
            if self.remotes.len() < REMOTES && !self.remotes.contains(&remote) {
                self.remotes.push(remote);
            }
        }
    }

    fn tend(&mut self) -> Result<(), PathError> {
        if let Some(id) = self.current {
            match self.path() {
                Some(path) if std::mem::take(&mut self.must_move) || self.is_outdated(&path) => {
                    self.outdated.push(id);
                    (self.current, self.failures) = (None, 0);
                }
                Some(path) if path.health == PathHealth::Validating => {}
                Some(_) => self.failures = 0,
                None => {
                    self.failures += 1;
                    let pause = RETRY_PAUSE * self.failures.min(LONGEST_PAUSE);
                    (self.current, self.retry_at) = (None, now() + pause);
                }
            }
        }
        self.outdated.retain(|id| {
            let closed = self
                .connection
                .update(|state| state.proto.close_path(now(), *id));
            closed == Err(ebbtide_proto::PathError::LastPath)
        });
        if self.current.is_none()
            && now() >= self.retry_at
            && let Some(remote) = self.remote_to_try()
        {
            match start(&self.connection, &self.options, remote) {
                Ok(id) => self.current = Some(id),
                Err(error @ PathError::NotAllowed) => return Err(error),
                Err(error) => tracing::debug!(%error, %remote, "the path stays closed for now"),
            }
        }
        Ok(())
    }

    /// A connection's only path moves instead of being replaced, which works without multipath too.
    async fn follow_by_migration(&mut self, path: &PathStats) {
        // An interface that returns with its old address may still be a new device.
        self.must_move |= self.is_outdated(path);
        if !self.must_move || now() < self.retry_at {
            return;
        }
        let Ok(socket) = self.options.bind(Type::DGRAM, path.remote) else {
            return;
        };
        let address = socket.local_addr().ok().and_then(|at| at.as_socket());
        if let Err(error) = migration::migrate(&self.connection, socket.into()).await {
            tracing::debug!(%error, "the connection stays at its old address for now");
            self.retry_at = now() + RETRY_PAUSE;
            return;
        }
        let paths = self.connection.lock().proto.paths();
        let moved = paths.iter().find(|path| Some(path.local) == address);
        (self.current, self.must_move) = (moved.map(|path| path.id), false);
    }

    fn sole_path(&self) -> Option<PathStats> {
        let mut paths = self.connection.lock().proto.paths();
        paths
            .pop()
            .filter(|path| paths.is_empty() && Some(path.id) == self.current)
    }

    fn path(&self) -> Option<PathStats> {
        let paths = self.connection.lock().proto.paths();
        paths.into_iter().find(|path| Some(path.id) == self.current)
    }

    fn is_outdated(&self, path: &PathStats) -> bool {
        // An announcement may have brought a better address than the one that has yet to answer.
        let overtaken =
            path.health == PathHealth::Validating && self.remote_to_try() != Some(path.remote);
        let source = || self.options.source_for(path.remote).ok();
        overtaken || (self.has_own_socket(path.remote) && source() != Some(path.local.ip()))
    }

    fn remote_to_try(&self) -> Option<SocketAddr> {
        let mut remotes = self.options.remotes(&self.remotes);
        remotes.retain(|to| !self.has_own_socket(*to) || self.options.source_for(*to).is_ok());
        Some(remotes[(self.failures as usize).checked_rem(remotes.len())?])
    }

    /// The endpoint's sockets are the application's business, and may not be the system's at all.
    fn has_own_socket(&self, remote: SocketAddr) -> bool {
        let endpoint = lock(&self.connection.endpoint.state);
        sockets::shared_address(&endpoint, &self.options, remote).is_none()
    }
}
