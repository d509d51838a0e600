//! News of a connection's paths.

use ebbtide_proto::Event;
use tokio::sync::broadcast::{self, error::RecvError};

use crate::{PathClosure, PathId};

/// The events that a listener may fall behind by. A peer can cause any number.
const BACKLOG: usize = 64;

/// A change among a connection's paths. [`Connection::paths`](crate::Connection::paths) has the
/// present state.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum PathEvent {
    /// The peer has answered on a new path.
    Opened(PathId),
    /// A path's health, status or addresses have changed.
    Changed(PathId),
    /// A path has ended, and what it had in flight has moved to the others.
    Closed(PathId, PathClosure),
    /// The server's [`announced_addresses`](crate::Connection::announced_addresses) have changed.
    AddressesAnnounced,
    /// The listener fell behind, and the oldest events were dropped.
    Missed,
}

/// The [`PathEvent`]s of one connection, from when this was made. It does not keep the connection
/// open.
///
/// ```
/// # async fn example(connection: ebbtide::Connection) -> Result<(), Box<dyn std::error::Error>> {
/// use ebbtide::{PathEvent, PathOptions};
///
/// let mut events = connection.path_events();
/// connection.open_path(&PathOptions::new().interface("wlan0")).await?;
/// while let Some(event) = events.next().await {
///     if let PathEvent::Closed(path, why) = event {
///         println!("path {path} has closed: {why}");
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct PathEvents(broadcast::Receiver<PathEvent>);

impl PathEvents {
    /// The next event, or `None` once the connection has ended.
    ///
    /// Cancel safe: no event is lost.
    pub async fn next(&mut self) -> Option<PathEvent> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(_)) => Some(PathEvent::Missed),
            Err(RecvError::Closed) => None,
        }
    }
}

/// Allocates nothing until somebody listens.
#[derive(Default)]
pub(crate) enum Listeners {
    #[default]
    None,
    Some(broadcast::Sender<PathEvent>),
    Ended,
}

impl Listeners {
    pub(crate) fn subscribe(&mut self) -> PathEvents {
        if let Self::Some(sender) = self {
            return PathEvents(sender.subscribe());
        }
        let (sender, receiver) = broadcast::channel(BACKLOG);
        if let Self::None = self {
            *self = Self::Some(sender);
        }
        PathEvents(receiver)
    }

    /// Passes on those of the core's events that are about paths.
    pub(crate) fn tell(&self, event: &Event) {
        let Self::Some(sender) = self else {
            return;
        };
        _ = sender.send(match *event {
            Event::PathOpened(id) => PathEvent::Opened(id),
            Event::PathChanged(id) => PathEvent::Changed(id),
            Event::PathClosed(id, why) => PathEvent::Closed(id, why),
            Event::AddressesAnnounced => PathEvent::AddressesAnnounced,
            _ => return,
        });
    }
}
