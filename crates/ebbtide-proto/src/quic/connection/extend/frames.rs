//! Writes and reads the frames of extensions.

use std::mem;
use std::time::Instant;

use super::Connection;
use crate::error::{Code, TransportError};
use crate::extension::share::Reservation;
use crate::extension::table::Deferred;
use crate::extension::{Anchor, Operation};
use crate::limits::EXTENSION_FRAMES_PER_PACKET;
use crate::path::Path;
use crate::quic::builder::Builder;
use crate::quic::connection::receive::Packet;
use crate::quic::connection::scheduling::Load;
use crate::recovery::sent::SentFrame;
use crate::wire::cursor::{Encode, Reader, Sink};
use crate::wire::frame::Frame;
use crate::wire::header::PacketKind;
use crate::wire::varint::varint_len;

/// How much longer a frame's type can be than a DATAGRAM frame's.
const LONGER_TYPE: usize = 7;

struct ExtensionFrame<'a> {
    frame_type: u64,
    with_len: bool,
    body: &'a [u8],
}

impl Encode for ExtensionFrame<'_> {
    fn encode(&self, out: &mut impl Sink) {
        out.varint(self.frame_type);
        match self.with_len {
            true => out.prefixed(self.body),
            false => out.bytes(self.body),
        }
    }
}

impl Connection {
    #[inline]
    pub(in super::super) fn has_extension_frames(&self) -> bool {
        let extensions = self.extensions.as_ref();
        extensions.is_some_and(|all| all.share.is_waiting())
    }

    /// The most that packets have had to leave, so that the largest datagram does not come and go.
    pub(in super::super) fn most_spare_room(&self) -> usize {
        self.extensions
            .as_ref()
            .map_or(0, |all| all.most_spare_room)
    }

    pub(super) fn max_frame_size(&self, uses_spare_room: bool) -> usize {
        let room = |path: &Path| self.datagram_room(path, path.link.mtu.confirmed());
        let working = self.all_paths().filter(|path| path.works());
        let room = working.map(room).min().unwrap_or_else(|| room(&self.path));
        room + usize::from(uses_spare_room) * self.most_spare_room() - LONGER_TYPE
    }

    /// Fills a packet with spare room, then the frames of extensions, then those of the core.
    /// Returns whether the next packet has more to carry than stream data.
    pub(in super::super) fn fill_extended(
        &mut self,
        now: Instant,
        builder: &mut Builder<'_>,
        may_elicit: bool,
        has_signals: bool,
    ) -> bool {
        if !may_elicit || builder.draft.kind != PacketKind::OneRtt {
            return self.fill_core(now, builder, may_elicit, has_signals);
        }
        let turn = self.multipath.as_ref().map(|multipath| multipath.turn.load);
        let is_shared = turn.is_none_or(|load| load == Load::Shared);
        let is_open = is_shared && self.path.space.probes == 0 && self.has_extension_frames();
        if is_open && !self.core_is_waiting(now) {
            self.table().share.forgive();
        }
        let has_turn = is_open && self.table().share.has_turn(builder.room());
        if has_turn && self.push_extension_frames(builder, true) {
            self.table().share.on_packet(builder.draft.len(), 0);
            return true;
        }

        let blank = builder.draft;
        self.leave_spare_room(now, builder);
        let room = builder.room();
        let theirs = match has_turn && self.push_extension_frames(builder, false) {
            true => builder.draft.len(),
            false => 0,
        };
        let has_more = self.fill_core(now, builder, true, has_signals);
        if builder.room() < room {
            let ours = builder.draft.len().saturating_sub(theirs);
            self.table().share.on_packet(theirs, ours);
        } else {
            builder.draft = blank;
            if is_open && !has_turn {
                self.table().share.forgive();
                return self.fill_extended(now, builder, true, has_signals);
            }
        }
        has_more
    }

    fn core_is_waiting(&self, now: Instant) -> bool {
        self.streams.has_data()
            || !self.outgoing_datagrams.is_empty()
            || self.has_core_signals()
            || self.is_ack_due(now)
    }

    fn leave_spare_room(&mut self, now: Instant, builder: &mut Builder<'_>) {
        let room = self.table().spare_room;
        // quiceh's rules, and a datagram that waits for the MTU, let data into empty packets only.
        if room > 0
            && !self.streams.is_strict()
            && (self.outgoing_datagrams.is_empty()
                || self.has_datagram(now, self.path.packet_size()))
        {
            builder.push_passive(&Frame::Padding(room));
        }
    }

    /// Adds frames in their turn, while they fit and are of the kind that travels `alone`, or of
    /// the other. Returns whether there were any.
    fn push_extension_frames(&mut self, builder: &mut Builder<'_>, alone: bool) -> bool {
        let mut pushed = false;
        // The packets of a batch can be smaller than the path allows. Then a later one has more room.
        let is_short = builder.draft.len() + builder.room() < self.path.packet_size().into();
        for _ in 0..EXTENSION_FRAMES_PER_PACKET {
            let extensions = self.table();
            let Some((slot, Reservation { frame_type, size })) = extensions.share.peek() else {
                break;
            };
            let parser = extensions.find(&Operation::ParseFrame(frame_type), Anchor::Replace);
            let with_len = parser.is_none();
            let len_len = usize::from(with_len) * varint_len(builder.room() as u64);
            let fields = varint_len(frame_type) + len_len;
            let room = builder.room().saturating_sub(fields);
            let is_other_kind = (extensions.slots[slot].spare_room > 0) != alone;
            let fits_later = || pushed || is_short || size <= self.max_frame_size(alone);
            if is_other_kind || room == 0 || (size > room && fits_later()) {
                break;
            }
            let extensions = self.table();
            extensions.share.pop();

            let (operation, mut body) = (
                Operation::WriteFrame(frame_type),
                mem::take(&mut extensions.scratch),
            );
            let arguments = [room as u64, self.path.id.into(), builder.draft.number];
            match self.run_operation(&operation, &arguments, &[], &mut body) {
                Some(_) if body.len() > room => {
                    self.reject(&operation, format!("{} bytes for {room}", body.len()));
                }
                Some(tag) if !body.is_empty() => {
                    pushed |= builder.push(&ExtensionFrame {
                        frame_type,
                        with_len,
                        body: &body,
                    });
                    let record = SentFrame::Extension { frame_type, tag };
                    self.path.space.sent.record_frame(record);
                }
                _ => {}
            }
            self.table().share.charge(slot, fields + body.len());
            self.table().scratch = body;
        }
        pushed
    }

    pub(in super::super) fn on_extension_fate(&mut self, fate: Operation, tag: u64) {
        if self.hooked(&fate) {
            self.table().deferred.push_back(Deferred::Fate(fate, tag));
        }
    }

    /// The core could not read a frame with `left` bytes of the payload to go, and gave `error`.
    /// Returns what follows the frame, if it is an extension's.
    pub(in super::super) fn on_unknown_frame<'a>(
        &mut self,
        packet: &Packet<'a>,
        left: usize,
        error: TransportError,
    ) -> Result<&'a [u8], TransportError> {
        let operation = Operation::ProcessFrame(error.frame_type());
        let extensions = self.extensions.as_ref();
        let processor = extensions.and_then(|all| all.find(&operation, Anchor::Replace));
        if processor.is_none() || packet.kind != PacketKind::OneRtt {
            return Err(error);
        }
        let payload = packet.payload;
        let parts = match packet.version.is_reversed() {
            true => self.parse_frame(Reader::<true>(&payload[..left])),
            false => self.parse_frame(Reader::<false>(&payload[payload.len() - left..])),
        };
        let Some((body, rest)) = parts else {
            return Err(error);
        };
        let arguments = [self.path.id.into(), packet.number];
        match self.run_operation(&operation, &arguments, body, &mut Vec::new()) {
            None | Some(0) => Ok(rest),
            Some(_) => Err(Code::PROTOCOL_VIOLATION
                .because("a frame that its extension refuses")
                .in_frame(error.frame_type())),
        }
    }

    /// Returns a frame's body, and what follows it.
    fn parse_frame<'a, const R: bool>(
        &mut self,
        mut from: Reader<'a, R>,
    ) -> Option<(&'a [u8], &'a [u8])> {
        let operation = Operation::ParseFrame(from.varint()?);
        let body = match self.run_operation(&operation, &[], from.0, &mut Vec::new()) {
            Some(len) => from.bytes(len.try_into().ok()?)?,
            None => from.prefixed()?,
        };
        Some((body, from.0))
    }

    #[inline]
    pub(in super::super) fn watch_frame(&mut self, anchor: Anchor, frame: &Frame<'_>, number: u64) {
        if self.hooked(&Operation::ProcessFrame(0)) {
            let operation = Operation::ProcessFrame(frame.type_code());
            self.watch(&operation, anchor, &[self.path.id.into(), number]);
        }
    }
}
