//! Packets that an extension has rebuilt, at either end.
//!
//! Such a packet is never acknowledged, so it gives no round-trip sample, and its sender's
//! congestion controller hears that it was lost. The extension reports it in a frame of its own.

use super::Connection;
use crate::extension::Operation;
use crate::path::RouteId;
use crate::quic::connection::receive::Packet;
use crate::wire::header::PacketKind;
use crate::{Ecn, PathId};

impl Connection {
    /// Whether the packet's frames have been processed already, although it never arrived.
    #[inline]
    pub(in super::super) fn was_recovered(&self, kind: PacketKind, number: u64) -> bool {
        let recovered = self.path.recovered.as_ref();
        recovered.is_some_and(|all| kind == PacketKind::OneRtt && all.is_duplicate(number))
    }

    pub(super) fn replay(&mut self, slot: usize, number: u64, payload: &[u8]) {
        if !self.handshake.complete
            || !self.path.is_routed()
            || self.path.space.received.is_duplicate(number)
            || self.was_recovered(PacketKind::OneRtt, number)
        {
            return;
        }
        let packet = Packet {
            kind: PacketKind::OneRtt,
            version: self.version,
            number,
            header: &[],
            payload,
            landed: None,
        };
        let now = self.table().now;
        self.table().replaying = true;
        let outcome = self.on_frames(now, RouteId::Current, &packet);
        self.table().replaying = false;
        match outcome {
            Ok(Some(_)) => {
                let recovered = self.path.recovered.get_or_insert_default();
                recovered.insert(now, number, false, Ecn::NotEct);
                self.stats.packets_recovered += 1;
                let arguments = [self.path.id.into(), number];
                self.run_own(slot, &Operation::PacketRecovered, &arguments);
            }
            Ok(None) => {}
            Err(error) => self.fail(now, error),
        }
    }

    /// Other frames are small, and are simply sent again.
    pub(super) fn on_recovered_by_peer(&mut self, path: PathId, number: u64) {
        let sent = self.find_path(path).map(|path| &path.space.sent);
        for chunk in sent.map(|sent| sent.data_of(number)).unwrap_or_default() {
            self.streams.on_data_acked(chunk);
        }
    }
}
