//! The peer's control stream (RFC 9114 section 6.2.1).

use bytes::Bytes;
use ebbtide::Side;

use super::Shared;
use crate::{
    Priority,
    error::{Code, Violation},
    frame::{self, Deframer, Header, take_varint},
    limits,
    priority::Signal,
    settings::Settings,
};

#[derive(Default)]
pub(super) struct ControlReader {
    frames: Deframer,
    /// The type of the frame being collected.
    current: Option<u64>,
    goaway: Option<u64>,
    max_push_id: u64,
}

impl ControlReader {
    pub(super) fn on_chunk(&mut self, shared: &Shared, chunk: Bytes) -> Result<(), Violation> {
        self.frames.push(chunk);
        loop {
            if let Some(kind) = self.current {
                let Some(payload) = self.frames.payload() else {
                    return Ok(());
                };
                self.on_frame(shared, kind, &payload)?;
            }
            self.current = None;
            let Some(header) = self.frames.header() else {
                return Ok(());
            };
            self.current = is_wanted(shared, header)?.then_some(header.kind);
        }
    }

    fn on_frame(
        &mut self,
        shared: &Shared,
        kind: u64,
        mut payload: &[u8],
    ) -> Result<(), Violation> {
        if kind == frame::SETTINGS {
            shared.on_settings(Settings::decode(payload)?);
            return Ok(());
        }
        let may_continue = matches!(kind, frame::PRIORITY_UPDATE | frame::PUSH_PRIORITY_UPDATE);
        let id = take_varint(&mut payload)
            .filter(|_| payload.is_empty() || may_continue)
            .ok_or(Violation::new(
                Code::FRAME_ERROR,
                "control frame of the wrong length",
            ))?;
        let id_error = |reason| Err(Violation::new(Code::ID_ERROR, reason));
        let is_request = id % 4 == 0;

        match kind {
            frame::GOAWAY if self.goaway.is_some_and(|previous| id > previous) => {
                return id_error("GOAWAY with a higher ID than before");
            }
            // A client's GOAWAY is about pushes, and there are none.
            frame::GOAWAY if shared.side == Side::Server => self.goaway = Some(id),
            frame::GOAWAY | frame::PRIORITY_UPDATE if !is_request => {
                return id_error("ID that is not a request stream's");
            }
            frame::GOAWAY => {
                self.goaway = Some(id);
                shared.on_goaway(id);
            }
            frame::PRIORITY_UPDATE => {
                if let Some(signal) = Signal::parse(payload) {
                    shared.on_priority_update(id, signal.over(Priority::default()));
                }
            }
            frame::MAX_PUSH_ID if id < self.max_push_id => {
                return id_error("MAX_PUSH_ID lower than before");
            }
            frame::MAX_PUSH_ID => self.max_push_id = id,
            _ => return id_error("reference to a push that was never promised"),
        }
        Ok(())
    }
}

/// Decides from its header alone whether a frame is collected, skipped or an error.
fn is_wanted(shared: &Shared, Header { kind, len }: Header) -> Result<bool, Violation> {
    let is_first = shared.peer_settings.get().is_none();
    let allowed = match kind {
        frame::SETTINGS => is_first,
        _ if is_first => {
            return Err(Violation::new(
                Code::MISSING_SETTINGS,
                "control stream without SETTINGS",
            ));
        }
        frame::GOAWAY | frame::CANCEL_PUSH => true,
        frame::MAX_PUSH_ID | frame::PRIORITY_UPDATE | frame::PUSH_PRIORITY_UPDATE => {
            shared.side == Side::Server
        }
        _ if frame::is_known(kind) => false,
        _ => return Ok(false),
    };
    if !allowed {
        return Err(Violation::new(
            Code::FRAME_UNEXPECTED,
            "unexpected frame on the control stream",
        ));
    }
    if len > limits::CONTROL_FRAME {
        return Err(Violation::new(
            Code::EXCESSIVE_LOAD,
            "control frame too long",
        ));
    }
    Ok(true)
}
