//! What a hook can do with its connection.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::decisions::PROBES;
use super::{Connection, micros};
use crate::extension::share::Reservation;
use crate::extension::table::{Deferred, Slot};
use crate::extension::{Anchor, AttachError, Definition, Fault, Field, Operation};
use crate::limits::{
    BASE_MTU, EXTENSION_MESSAGE_BYTES, EXTENSION_REQUESTS, MAX_UDP_PAYLOAD, RESERVED_FRAMES,
    SPARE_ROOM,
};
use crate::path::Path;
use crate::recovery::rtt::GRANULARITY;
use crate::{ConnectionStats, Event, PathId, Side, VarInt};

const DAY: u64 = 24 * 60 * 60 * 1_000_000;

/// A hook's access to its connection. Paths are named by their ID; one that does not exist reads as
/// zeros and ignores what is done to it, since it may just have closed.
pub struct Context<'a> {
    connection: &'a mut Connection,
    slot: usize,
    may_write: bool,
}

impl<'a> Context<'a> {
    pub(super) fn new(connection: &'a mut Connection, slot: usize, may_write: bool) -> Self {
        Self {
            connection,
            slot,
            may_write,
        }
    }

    /// The current time.
    pub fn now(&mut self) -> Instant {
        self.connection.table().now
    }

    /// Which end of the connection this is.
    pub fn side(&self) -> Side {
        self.connection.side
    }

    /// Reads a field. Only those of a path look at `path`.
    pub fn get(&mut self, field: Field, path: u64) -> u64 {
        let (now, own) = (self.now(), self.own());
        let (timer, spare_room, shows_payloads) = (own.timer, own.spare_room, own.shows_payloads);
        let this = &*self.connection;
        let of_streams = |read: fn(&ConnectionStats) -> u64| {
            let mut stats = ConnectionStats::default();
            this.streams.add_stats(&mut stats);
            read(&stats)
        };
        let of_path = |read: fn(&Path) -> u64| {
            let path = path_id(path).and_then(|id| this.find_path(id));
            path.map_or(0, read)
        };
        match field {
            Field::Now => this.moment(now),
            Field::Side => (this.side == Side::Server).into(),
            Field::Version => this.version.number().into(),
            Field::StreamBytesSent => of_streams(|stats| stats.stream_bytes_sent),
            Field::StreamBytesResent => of_streams(|stats| stats.stream_bytes_resent),
            Field::StreamBytesReceived => of_streams(|stats| stats.stream_bytes_received),
            Field::UnsentBytes => this.streams.waiting(),
            Field::MaxFrameSize => this.max_frame_size(spare_room > 0) as u64,
            Field::MaxPacketSize => this.peer.max_udp_payload,
            Field::Rtt => of_path(|path| micros(path.link.rtt.smoothed)),
            Field::RttVariation => of_path(|path| micros(path.link.rtt.variation)),
            Field::MinRtt => of_path(|path| micros(path.link.rtt.min)),
            Field::Mtu => of_path(|path| path.link.mtu.confirmed().into()),
            Field::BytesInFlight => of_path(|path| path.link.in_flight),
            Field::OldestInFlight => of_path(|path| path.space.sent.oldest_number()),
            Field::CongestionWindow => of_path(|path| path.link.window()),
            Field::PacingRate => of_path(|path| path.link.pacing_rate()),
            Field::Probes => of_path(|path| path.space.probes.into()),
            Field::Timer => timer.map_or(0, |at| micros(at.saturating_duration_since(now))),
            Field::SpareRoom => spare_room as u64,
            Field::ShowPayloads => shows_payloads.into(),
        }
    }

    /// Writes a field. Passive hooks and [`Operation::Init`] can write only the extension's own.
    pub fn set(&mut self, field: Field, path: u64, value: u64) -> Result<(), Fault> {
        let range = writable_range(field).filter(|_| self.may_write || field.is_own());
        let range = range.ok_or_else(|| Fault::new(format!("this hook cannot write {field}")))?;
        if !range.contains(&value) {
            return Err(Fault::new(format!(
                "invalid output: {value} is out of range for {field}"
            )));
        }
        let (now, id) = (self.now(), path_id(path));
        let path = id.and_then(|id| self.connection.path_mut(id));
        match (field, path) {
            (Field::CongestionWindow, Some(path)) => path.link.imposed.window = Some(value),
            (Field::PacingRate, Some(path)) => path.link.imposed.pacing_rate = Some(value),
            (Field::Probes, Some(path)) if value > 0 => {
                let probe = Deferred::Probe(path.id, value as u8);
                self.request(probe);
            }
            (Field::MaxPacketSize, _) => {
                // Later paths take their limit from there.
                let limit = &mut self.connection.peer.max_udp_payload;
                *limit = value.min(*limit);
                let paths = self.connection.all_paths_mut();
                paths.for_each(|path| path.link.mtu.limit_to(value));
            }
            (Field::Timer, _) => {
                let delay = Duration::from_micros(value).max(GRANULARITY);
                self.own().timer = (value > 0).then(|| now + delay);
            }
            (Field::SpareRoom, _) => {
                self.own().spare_room = value as usize;
                if value as usize > self.connection.table().most_spare_room {
                    // The largest datagram shrinks with it.
                    self.connection.notify(Event::MtuChanged);
                }
                self.connection.table().review();
            }
            (Field::ShowPayloads, _) => {
                self.own().shows_payloads = value == 1;
                self.connection.table().review();
            }
            _ => {}
        }
        Ok(())
    }

    /// Asks for one run of the extension's [`Operation::WriteFrame`], with room for a body of
    /// `size`. At most 256 reservations may wait.
    pub fn reserve_frame(&mut self, frame_type: u64, size: usize) -> Result<(), Fault> {
        let writer = (Operation::WriteFrame(frame_type), Anchor::Replace);
        if !self.own().definition.0.hooks.contains(&writer) {
            return Err(Fault::new(format!("it does not replace {}", writer.0)));
        }
        let (slot, reservation) = (self.slot, Reservation { frame_type, size });
        match self.connection.table().share.reserve(slot, reservation) {
            true => Ok(()),
            false => Err(Fault::new(format!(
                "a flood of frames: over {RESERVED_FRAMES} are waiting"
            ))),
        }
    }

    /// Queues a message for [`Connection::read_extension_message`].
    pub fn message(&mut self, message: &[u8]) {
        let message = Bytes::copy_from_slice(message);
        let queue = &mut self.own().messages;
        queue.push(message, None, EXTENSION_MESSAGE_BYTES);
        self.connection.notify(Event::ExtensionMessage);
    }

    /// Runs a [named](Operation::Named) operation that another extension has at
    /// [`Anchor::Replace`], which a passive hook may not. It fails if that leads back to an
    /// extension that is running.
    pub fn call(&mut self, name: &str, input: &[u8], output: &mut Vec<u8>) -> Result<u64, Fault> {
        self.check_active("call operations")?;
        let operation = Operation::Named(name.into());
        self.connection
            .try_operation(&operation, Anchor::Replace, &[], input, output)?
            .ok_or_else(|| Fault::new(format!("no active extension defines {operation}")))
    }

    /// Attaches another extension, as [`Connection::attach_extension`] does.
    pub fn attach(&mut self, definition: Definition) -> Result<(), AttachError> {
        let now = self.now();
        let started = self.connection.attach_late(now, definition)?;
        started.map_err(AttachError::Failed)
    }

    /// Hands over the frames of a 1-RTT packet that never arrived, to be processed once this hook
    /// has returned. Unless it is a duplicate they meet every check, and
    /// [`Operation::PacketRecovered`] follows. The packet is never acknowledged.
    pub fn inject(&mut self, path: u64, number: u64, payload: &[u8]) -> Result<(), Fault> {
        if number > VarInt::MAX.0 || payload.len() > MAX_UDP_PAYLOAD.into() {
            return Err(Fault::new("invalid output: there can be no such packet"));
        }
        let inject = path_id(path).map(|path| Deferred::Inject {
            slot: self.slot,
            path,
            number,
            payload: payload.to_vec(),
        });
        inject.into_iter().for_each(|inject| self.request(inject));
        Ok(())
    }

    /// Says that the peer has recovered one of our packets. Its stream data need not be sent again,
    /// but to congestion control it is lost all the same.
    pub fn recovered(&mut self, path: u64, number: u64) -> Result<(), Fault> {
        self.check_active("settle packets")?;
        if let Some(id) = path_id(path) {
            self.request(Deferred::Recovered(id, number));
        }
        Ok(())
    }

    fn check_active(&self, action: &str) -> Result<(), Fault> {
        match self.may_write {
            true => Ok(()),
            false => Err(Fault::new(format!("this hook cannot {action}"))),
        }
    }

    /// Excess is no fault, since the peer may be behind it, and loss recovery makes up for it.
    fn request(&mut self, request: Deferred) {
        let extensions = self.connection.table();
        extensions.requests += 1;
        if extensions.requests <= EXTENSION_REQUESTS {
            extensions.deferred.push_back(request);
        }
    }

    fn own(&mut self) -> &mut Slot {
        &mut self.connection.table().slots[self.slot]
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.connection).finish()
    }
}

fn path_id(path: u64) -> Option<PathId> {
    path.try_into().ok().map(PathId)
}

fn writable_range(field: Field) -> Option<RangeInclusive<u64>> {
    Some(match field {
        Field::MaxPacketSize => BASE_MTU.into()..=MAX_UDP_PAYLOAD.into(),
        Field::CongestionWindow => 0..=1 << 40,
        Field::PacingRate => 1..=1 << 50,
        Field::Probes => 0..=*PROBES.end(),
        Field::Timer => 0..=DAY,
        Field::SpareRoom => 0..=SPARE_ROOM as u64,
        Field::ShowPayloads => 0..=1,
        _ => return None,
    })
}
