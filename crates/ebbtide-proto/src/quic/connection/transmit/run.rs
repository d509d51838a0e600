//! Sends a run of packets, and records it at once.

use std::time::Instant;

use super::Connection;
use super::packet::Plan;
use crate::quic::run::MIN_PACKET;
use crate::quic::run::outgoing::{Form, Written};
use crate::recovery::sent::Traits;
use crate::wire::protected::Mask;

impl Connection {
    /// Seals as many packets of `size` into `out` as the next stream fills from one slice.
    pub(super) fn send_run(
        &mut self,
        now: Instant,
        plan: &Plan,
        traits: Traits,
        (out, size): (&mut [u8], usize),
        samples: &mut [Mask],
    ) -> Option<Written> {
        if size < MIN_PACKET || self.qlog.is_some() {
            return None;
        }
        #[cfg(feature = "extension")]
        if self.shapes_packets() {
            return None;
        }
        let sent = &mut self.path.space.sent;
        let form = Form {
            key: &self.keys.as_ref()?.send.packet,
            path: self.path.id,
            short_bits: plan.short_bits,
            destination: &plan.destination,
            first_number: sent.next_number(),
            number_len: plan.number_len,
            size,
        };
        let mut written = None;
        self.streams.write_run(size, |source| {
            let run = written.insert(match self.version.is_reversed() {
                true => form.write::<true>(source, out, samples),
                false => form.write::<false>(source, out, samples),
            });
            run.packets * run.first.len as usize
        });
        let run = written.filter(|run| run.packets > 0)?;
        sent.record_run(now, size as u16, traits, run.first, run.packets);
        self.stats.packets_sent += run.packets as u64;
        Some(run)
    }
}
