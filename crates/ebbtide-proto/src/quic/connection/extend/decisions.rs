//! The operations in which an extension can overrule the core.

use std::mem;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::{Connection, micros};
use crate::extension::Operation;
use crate::recovery::sent::Tally;
use crate::scheduler::Burst;
use crate::wire::header::Space;
use crate::{PathHealth, PathStatus};

const MINUTE: u64 = 60_000_000;
/// Probes ignore the congestion window, so there are few.
pub(super) const PROBES: RangeInclusive<u64> = 1..=4;
const NO_PATH: u64 = u64::MAX;

/// What [`Operation::Congestion`] is told of.
#[derive(Debug, Clone, Copy)]
pub(in super::super) enum Signal {
    Start,
    Ack,
    Loss,
    Mark,
    FalseLoss,
}

/// The packets that a [`Signal`] is about.
#[derive(Default)]
struct Evidence {
    bytes: u64,
    sent_at: Option<Instant>,
    flag: bool,
    rtt_sample: Option<Duration>,
}

impl Connection {
    /// A recovered packet's ACK frame gives no sample: it is as late as the repair was.
    pub(in super::super) fn update_rtt_extended(
        &mut self,
        now: Instant,
        sample: Duration,
        delay: Duration,
    ) -> Option<Duration> {
        if self.table().replaying {
            return None;
        }
        let (path, mut adjusted) = (self.path.id.into(), sample);
        let update = |this: &mut Self| {
            adjusted = this.path.link.rtt.update(now, sample, delay);
            micros(this.path.link.rtt.smoothed)
        };
        let arguments = [path, micros(sample), micros(delay)];
        let valid = |rtt| rtt <= MINUTE;
        if let Some(rtt) = self.decide(&Operation::UpdateRtt, (&arguments, &[]), update, valid) {
            self.path.link.rtt.smoothed = Duration::from_micros(rtt.max(1));
        }
        if self.hooked(&Operation::ProbeTimeout) {
            let timeout = self.decide(
                &Operation::ProbeTimeout,
                (&[path], &[]),
                |this| micros(this.path.link.rtt.probe_timeout() + this.peer_max_ack_delay()),
                |timeout| (1000..=MINUTE).contains(&timeout),
            );
            self.path.link.imposed.probe_timeout = timeout.map(Duration::from_micros);
        }
        Some(adjusted)
    }

    pub(in super::super) fn choose_probes(&mut self, space: Space, probes: u8) -> u8 {
        if space != Space::Data || !self.hooked(&Operation::Retransmit) {
            return probes;
        }
        let choice = self.decide(
            &Operation::Retransmit,
            (&[self.path.id.into(), self.path.pto_count.into()], &[]),
            |_| probes.into(),
            |count| PROBES.contains(&count),
        );
        choice.map_or(probes, |count| count as u8)
    }

    pub(super) fn probe_now(&mut self, count: u8) {
        if self.path.can_send() && self.awaits_ack(&self.path, Space::Data) {
            self.prepare_probes(Space::Data, count);
        }
    }

    #[inline]
    pub(in super::super) fn choose_spin(&mut self, spin: bool) -> bool {
        if !self.hooked(&Operation::SpinBit) {
            return spin;
        }
        let path = [self.path.id.into()];
        let (core, valid) = (|_: &mut Self| spin.into(), |bit| bit <= 1);
        let choice = self.decide(&Operation::SpinBit, (&path, &[]), core, valid);
        choice.map_or(spin, |bit| bit == 1)
    }

    pub(in super::super) fn choose_path(
        &mut self,
        burst: Option<Burst>,
        waiting: u64,
    ) -> Option<Burst> {
        if !self.hooked(&Operation::ChoosePath) {
            return burst;
        }
        let mut input = mem::take(&mut self.table().scratch);
        input.clear();
        let views = &self.multipath.as_ref()?.views;
        for view in views {
            let numbers = [
                view.id.into(),
                (view.status == PathStatus::Backup).into(),
                (view.health != PathHealth::Working).into(),
                micros(view.rtt),
                micros(view.min_rtt),
                view.window,
                view.in_flight,
                view.room,
            ];
            input.extend_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
        }
        let ours = burst.and_then(|burst| views.iter().position(|view| view.id == burst.path));
        let count = views.len() as u64;
        let choice = self.decide(
            &Operation::ChoosePath,
            (&[count, waiting], &input),
            |_| ours.map_or(NO_PATH, |index| index as u64),
            |index| index < count || index == NO_PATH,
        );
        self.table().scratch = input;
        let Some(index) = choice else {
            return burst;
        };
        let view = self.multipath.as_ref()?.views.get(index as usize);
        if let Some(view) = view.filter(|view| view.room > 0) {
            return Some(Burst::new(view.id, view.room));
        }
        // With no acknowledgement or pacing timer to come, nothing would ever end the wait.
        let mut links = self
            .all_paths()
            .filter(|path| path.works())
            .map(|path| &path.link);
        let will_ask_again = links.any(|link| link.in_flight > 0 || link.release_at.is_some());
        burst.filter(|_| !will_ask_again)
    }

    pub(super) fn choose_stream(&mut self) {
        if !self.hooked(&Operation::ChooseStream) {
            return;
        }
        let (mut input, mut count) = (mem::take(&mut self.table().scratch), 0);
        input.clear();
        for (id, unsent) in self.streams.contenders() {
            input.extend_from_slice([id.into(), unsent].map(u64::to_le_bytes).as_flattened());
            count += 1;
        }
        if count > 1 {
            let (operation, valid) = (Operation::ChooseStream, |index| index < count);
            let choice = self.decide(&operation, (&[count], &input), |_| 0, valid);
            self.streams.skip_turns(choice.unwrap_or(0) as usize);
        }
        self.table().scratch = input;
    }

    #[inline]
    pub(in super::super) fn report_ack(&mut self, acked: &Tally, rtt_sample: Option<Duration>) {
        let Some((_, sent_at)) = acked.newest.filter(|_| self.extensions.is_some()) else {
            return;
        };
        let evidence = Evidence {
            bytes: acked.bytes,
            sent_at: Some(sent_at),
            flag: self.path.link.was_limited_since(sent_at),
            rtt_sample,
        };
        self.steer(Signal::Ack, &evidence);
        let arguments = [self.path.id.into(), acked.packets, acked.bytes];
        self.announce(&Operation::PacketsAcked, &arguments, &[]);
    }

    #[inline]
    pub(in super::super) fn report_loss(&mut self, lost: &Tally, counts: bool, persistent: bool) {
        if self.extensions.is_none() {
            return;
        }
        if let Some((_, sent_at)) = lost.newest.filter(|_| counts) {
            let evidence = Evidence {
                bytes: lost.bytes,
                sent_at: Some(sent_at),
                flag: persistent,
                rtt_sample: None,
            };
            self.steer(Signal::Loss, &evidence);
        }
        self.report_lost(lost.bytes);
    }

    pub(in super::super) fn report_signal(&mut self, signal: Signal, sent_at: Instant) {
        let evidence = Evidence {
            sent_at: Some(sent_at),
            ..Evidence::default()
        };
        self.steer(signal, &evidence);
    }

    /// The core's controller runs all the same, and rules until a window is imposed.
    fn steer(&mut self, signal: Signal, evidence: &Evidence) {
        if !self.hooked(&Operation::Congestion) {
            return;
        }
        if !mem::replace(&mut self.path.link.imposed.announced, true) {
            self.steer(Signal::Start, &Evidence::default());
        }
        let now = self.table().now;
        let arguments = [
            signal as u64,
            self.path.id.into(),
            self.moment(now),
            self.path.link.mtu.confirmed().into(),
            micros(self.path.link.rtt.smoothed),
            evidence.bytes,
            evidence.sent_at.map_or(0, |at| self.moment(at)),
            evidence.flag.into(),
            evidence.rtt_sample.map_or(0, micros),
        ];
        self.run_operation(&Operation::Congestion, &arguments, &[], &mut Vec::new());
    }
}
