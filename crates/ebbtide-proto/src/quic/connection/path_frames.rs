//! The frames that manage paths, coming in and going out (RFC 10069 §4).

use std::time::Instant;

use super::Connection;
use crate::error::{Code, TransportError};
use crate::path::standing::Phase;
use crate::quic::builder::Builder;
use crate::recovery::sent::SentFrame;
use crate::wire::frame::Frame;
use crate::wire::header::Space;
use crate::wire::multipath::PathFrame;
use crate::{Event, PathId};

impl Connection {
    pub(super) fn on_path_frame(
        &mut self,
        now: Instant,
        id: u64,
        frame: &PathFrame<'_>,
    ) -> Result<(), TransportError> {
        use PathFrame::{Ack, MaxPathId, NewConnectionId, RetireConnectionId};
        if !self.is_multipath() {
            return Err(Code::FRAME_ENCODING_ERROR.because("multipath was not negotiated"));
        }
        let routine = matches!(frame, Ack(_) | NewConnectionId(_) | RetireConnectionId(_));
        if id > 0 || !routine {
            self.start_multipath(now);
        }
        let id = u32::try_from(id).ok().map(PathId);
        if *frame == MaxPathId {
            return self.on_max_path_id(id);
        }
        let limit = self.multipath.as_ref().map(|multipath| multipath.our_limit);
        let Some(id) = id.filter(|id| *id <= limit.unwrap_or_default()) else {
            return Err(Code::PROTOCOL_VIOLATION.because("a path ID beyond what we allowed"));
        };
        self.on_frame_about(now, id, frame)
    }

    /// Ignores a frame about a path that has gone.
    pub(super) fn on_frame_about(
        &mut self,
        now: Instant,
        id: PathId,
        frame: &PathFrame<'_>,
    ) -> Result<(), TransportError> {
        let outcome = self.with_path(id, |this| this.on_frame_about_this_path(now, frame));
        outcome.unwrap_or(Ok(()))
    }

    fn on_frame_about_this_path(
        &mut self,
        now: Instant,
        frame: &PathFrame<'_>,
    ) -> Result<(), TransportError> {
        let path = &mut self.path;
        match *frame {
            // Even for an abandoned path: what has arrived need not be sent again.
            PathFrame::Ack(ref ack) => self.on_ack(now, Space::Data, ack)?,
            PathFrame::Abandon(code) => self.on_path_abandon(now, code),
            _ if matches!(path.standing.phase, Phase::Abandoned { .. }) => {}
            PathFrame::Status(status, sequence) => {
                let (before, known) = (path.standing.status(), &mut path.standing.peer_status);
                if known.is_none_or(|(_, newest)| sequence > newest) {
                    *known = Some((status, sequence));
                }
                if path.is_open() && path.standing.status() != before {
                    self.report_path(now, Event::PathChanged(self.path.id));
                }
            }
            PathFrame::NewConnectionId(new) => self.on_new_connection_id(&new)?,
            PathFrame::RetireConnectionId(sequence) => path.local_ids.on_retire(sequence)?,
            PathFrame::IdsBlocked(expected) if expected > path.local_ids.next_sequence() => {
                return Err(Code::PROTOCOL_VIOLATION
                    .because("blocked on a connection ID beyond the next one"));
            }
            // Path IDs and connection IDs are granted as they come free, asked for or not.
            PathFrame::IdsBlocked(_) | PathFrame::PathsBlocked | PathFrame::MaxPathId => {}
        }
        Ok(())
    }

    /// §4.6.
    fn on_max_path_id(&mut self, limit: Option<PathId>) -> Result<(), TransportError> {
        let Some(limit) = limit.filter(|_| limit >= self.peer.max_path_id) else {
            return Err(Code::PROTOCOL_VIOLATION.because("a path limit out of range"));
        };
        if let Some(multipath) = &mut self.multipath {
            multipath.peer_limit = multipath.peer_limit.max(limit);
        }
        self.offer_path_ids();
        Ok(())
    }

    /// A path beyond the peer's limit must not be named, so its signals wait.
    pub(super) fn has_path_signals(&self) -> bool {
        let Some(multipath) = &self.multipath else {
            return self.path.has_signal();
        };
        let mut paths = self.all_paths();
        multipath.limit_due
            || multipath.blocked == Some(true)
            || paths.any(|path| path.has_signal() && path.id <= multipath.peer_limit)
    }

    pub(super) fn push_path_signals(&mut self, builder: &mut Builder<'_>) {
        if let Some(multipath) = &mut self.multipath {
            let frame = Frame::Path(multipath.our_limit.into(), PathFrame::MaxPathId);
            if multipath.limit_due && builder.push(&frame) {
                multipath.limit_due = false;
                let record = SentFrame::MaxPathId(multipath.our_limit);
                self.path.space.sent.record_frame(record);
            }
            // With a limit above ours, it is not the peer that blocks us.
            let frame = Frame::Path(multipath.peer_limit.into(), PathFrame::PathsBlocked);
            if multipath.blocked == Some(true)
                && (multipath.peer_limit > multipath.our_limit || builder.push(&frame))
            {
                multipath.blocked = Some(false);
            }
        }
        let (named, limit) = (self.multipath.is_some(), self.peer_path_limit());
        loop {
            let mut paths = self.all_paths_mut().filter(|path| path.id <= limit);
            let next = paths.find_map(|path| Some((path.next_signal(named)?, path)));
            let Some(((signal, _), path)) = next.filter(|((_, frame), _)| builder.push(frame))
            else {
                return;
            };
            path.on_signal_sent(signal);
            let record = SentFrame::Path(path.id, signal);
            drop(paths);
            self.path.space.sent.record_frame(record);
        }
    }
}
