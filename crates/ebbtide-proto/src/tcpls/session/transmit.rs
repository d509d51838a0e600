//! Decides which connection sends next, and what.

use std::time::{Duration, Instant};

use super::Session;
use crate::Event;
use crate::limits::MESSAGE_BYTES;
use crate::scheduler::{Burst, PathView};
use crate::stream::Control;
use crate::tcpls::batch::Batch;
use crate::tcpls::frame::{Frame, Report};
use crate::tcpls::ledger::Item;
use crate::tcpls::pipe::{Echo, Link, Path, Stage};
use crate::tcpls::{Action, MAX_RECORD, SocketId, Transmit};
use crate::tuning::{ACK_REQUEST_BYTES, MEASURE_INTERVAL, MIN_KERNEL_BACKLOG};
use crate::wire::cursor::Encode;
use crate::wire::frame::{Chunk, Frame as Quic};

/// What a connection sends besides the frames that concern itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Share {
    /// Data that is pinned or copied to it.
    Own,
    /// The session's signals and messages.
    Control,
    /// Those, and a burst of any data.
    Data(Burst),
}

impl Session {
    /// Says whether a socket still has bytes to write from an earlier [`Transmit`]. While it has,
    /// it gets no more.
    pub fn set_blocked(&mut self, socket: SocketId, blocked: bool) {
        if let Some(pipe) = self.find(socket).and_then(|at| self.paths[at].pipe_mut()) {
            pipe.blocked = blocked;
        }
    }

    /// Writes the next records into `out`. All of them must then go to their socket, in order.
    ///
    /// # Panics
    ///
    /// If `out` is shorter than [`MAX_RECORD`].
    pub fn poll_transmit(&mut self, now: Instant, out: &mut [u8]) -> Option<Transmit> {
        assert!(out.len() >= MAX_RECORD, "the buffer must hold a record");
        self.settle_memory(now);
        self.close_if_delivered(now);
        self.finish_draining(now);
        if self.close_reason.is_some() {
            return None;
        } else if self.plain.is_some() {
            return self.transmit_plain(now, out);
        }
        self.turns += 1;
        // A lone connection's acknowledgement should ride with its data.
        let shared_first =
            self.turns.is_multiple_of(2) || (self.paths.len() == 1 && !self.has_own_data(0));
        match shared_first {
            true => self
                .transmit_shared(now, out)
                .or_else(|| self.transmit_own(now, out)),
            false => self
                .transmit_own(now, out)
                .or_else(|| self.transmit_shared(now, out)),
        }
    }

    fn transmit_own(&mut self, now: Instant, out: &mut [u8]) -> Option<Transmit> {
        let (count, first) = (self.paths.len(), self.turns / 2);
        (first..first + count).map(|at| at % count).find_map(|at| {
            let path = &self.paths[at];
            let pipe = path.pipe().filter(|pipe| !pipe.blocked)?;
            let has_frames = pipe.ping_due
                || pipe.received.due().is_some_and(|due| due <= now)
                || pipe.report_due.is_some()
                || pipe.echo == Echo::Due
                || (path.closure.is_some() && !pipe.drain_sent);
            let is_due = has_frames || !pipe.tls.output.is_empty() || self.has_own_data(at);
            is_due.then(|| self.fill(now, at, Share::Own, out))?
        })
    }

    fn has_own_data(&self, at: usize) -> bool {
        let path = &self.paths[at];
        path.is_usable()
            && (self.streams.pinned_priority(path.id).is_some()
                || path.pipe().is_some_and(|pipe| !pipe.copies.is_empty()))
    }

    fn transmit_shared(&mut self, now: Instant, out: &mut [u8]) -> Option<Transmit> {
        let burst =
            (self.streams.has_data() || !self.outgoing_datagrams.is_empty()).then(|| self.pick());
        if let Some((at, burst)) = burst.flatten() {
            return self.fill(now, at, Share::Data(burst), out);
        }
        if !self.streams.has_control() && !self.ping_due && self.mailbox.next_outgoing().is_none() {
            return None;
        }
        // The connection that delivered last is the least likely to have failed unnoticed.
        let ready = (0..self.paths.len()).filter(|at| self.has_room(&self.paths[*at]));
        let at = ready.max_by_key(|at| {
            let path = &self.paths[*at];
            (
                path.joint_status() == crate::PathStatus::Available,
                path.pipe().map(|pipe| pipe.heard),
            )
        })?;
        self.fill(now, at, Share::Control, out)
    }

    fn has_room(&self, path: &Path) -> bool {
        path.pipe().is_some_and(|pipe| {
            let is_early = self.has_early_keys() && !pipe.tls.is_established();
            (path.is_usable() || is_early) && !pipe.blocked && !pipe.sent.is_full()
        })
    }

    fn pick(&mut self) -> Option<(usize, Burst)> {
        if let [only] = &self.paths[..] {
            return self
                .has_room(only)
                .then(|| (0, Burst::new(only.id, only.burst() as u64)));
        }
        let mut views = std::mem::take(&mut self.views);
        views.clear();
        views.extend(
            self.paths
                .iter()
                .filter(|path| path.closure.is_none())
                .map(|path| {
                    let [rtt, min_rtt] = path.rtts();
                    PathView {
                        id: path.id,
                        status: path.joint_status(),
                        health: path.health(),
                        rtt,
                        min_rtt,
                        window: path.details.tcp.congestion_window,
                        in_flight: path.pipe().map_or(0, |pipe| pipe.sent.in_flight),
                        room: if self.has_room(path) {
                            path.burst() as u64
                        } else {
                            0
                        },
                    }
                }),
        );
        let waiting = self.streams.waiting() + self.outgoing_datagrams.cost() as u64;
        let burst = self.scheduler.pick(&views, waiting.max(1));
        self.views = views;
        let at = self
            .find_path(burst?.path)
            .filter(|at| self.has_room(&self.paths[*at]))?;
        Some((at, burst?))
    }

    fn fill(&mut self, now: Instant, at: usize, share: Share, out: &mut [u8]) -> Option<Transmit> {
        let is_early = self.has_early_keys();
        let pipe = self.paths[at].pipe_mut()?;
        pipe.tls.maintain_key(self.config.key_update_interval);
        let mut len = pipe.flush(out);
        let may_send = pipe.stage == Stage::Open || (is_early && !pipe.tls.is_established());
        if may_send && pipe.tls.output.is_empty() {
            let before = pipe.sent.len();
            len += self.write_frames(now, at, share, &mut out[len..]);
            self.on_data_sent(now, at, before, share);
        }
        self.finish_transmit(now, at, len)
    }

    pub(super) fn finish_transmit(
        &mut self,
        now: Instant,
        at: usize,
        len: usize,
    ) -> Option<Transmit> {
        let path = &mut self.paths[at];
        path.bytes_sent += len as u64;
        let backlog = (2 * path.burst())
            .next_power_of_two()
            .max(MIN_KERNEL_BACKLOG);
        let pipe = path.pipe_mut().filter(|_| len > 0)?;
        pipe.spoke = now;
        if pipe.stage == Stage::Open && pipe.measured.is_none_or(|at| now >= at + MEASURE_INTERVAL)
        {
            pipe.measured = Some(now);
            self.actions.push_back(Action::Measure(pipe.socket));
        }
        Some(Transmit {
            socket: pipe.socket,
            len,
            backlog,
        })
    }

    fn write_frames(&mut self, now: Instant, at: usize, share: Share, out: &mut [u8]) -> usize {
        let (rtt, datagram_size) = (self.longest_rtt(), self.max_datagram_size());
        let (is_established, burst) = (!self.is_handshaking(), self.paths[at].burst() as u64);
        let Path {
            id,
            link: Link::Up(pipe),
            addresses,
            details,
            closure,
            ..
        } = &mut self.paths[at]
        else {
            return 0;
        };
        let mut batch = Batch::new(now, pipe, out, self.record_size);
        batch.qlog = self.qlog.as_deref_mut();
        batch.budget = match share {
            Share::Data(Burst { bytes, .. }) => bytes.clamp(1, burst),
            _ => burst,
        };
        let report = Report {
            answers_echo: false,
            addresses: *addresses,
            tcp: details.tcp,
        };
        write_own_frames(&mut batch, report, closure.is_some());

        if share != Share::Own {
            while is_established
                && batch.takes(MESSAGE_BYTES + Control::MAX_FRAME_LEN)
                && let Some((sequence, body)) = self.mailbox.next_outgoing()
            {
                batch.frame(&Frame::Message { sequence, body }, Item::Message(sequence));
                self.mailbox.on_sent();
            }
            while batch.takes(Control::MAX_FRAME_LEN)
                && let Some((control, frame)) = self.streams.next_control(now, rtt)
            {
                batch.frame(&Frame::Quic(frame), Item::Control(control));
            }
            if batch.takes(1) && std::mem::take(&mut self.ping_due) {
                batch.frame(&Frame::Quic(Quic::Ping), Item::Transient);
            }
        }
        if matches!(share, Share::Data(_)) {
            // Datagrams leave streams half of a burst.
            let mut left = batch.budget.div_ceil(2);
            while left > 0
                && let Some(data) = self.outgoing_datagrams.peek(now, datagram_size)
                && let frame = Frame::Quic(Quic::Datagram(data))
                && batch.takes(frame.encoded_len())
            {
                left = left.saturating_sub(frame.encoded_len() as u64);
                batch.lone_frame(&frame, Item::Transient);
                self.outgoing_datagrams.pop();
            }
            batch.fill(|batch| self.streams.write_data(batch));
        } else if share == Share::Own && closure.is_none() {
            while let Some(mut chunk) = batch.pipe.copies.pop_front() {
                if !self.streams.write_copy(&mut chunk, &mut batch) {
                    batch.pipe.copies.push_front(chunk);
                    break;
                }
            }
            batch.fill(|batch| self.streams.write_pinned(*id, batch));
        }
        let len = batch.finish(ACK_REQUEST_BYTES.min(self.config.send_buffer / 4));
        if self.datagram_writer
            && self.outgoing_datagrams.cost() <= self.config.datagram_send_buffer / 2
        {
            self.datagram_writer = false;
            self.notify(Event::DatagramsUnblocked);
        }
        len
    }

    /// Frees or copies the data among a connection's entries from `start` on.
    fn on_data_sent(&mut self, now: Instant, at: usize, start: usize, share: Share) {
        let status = self.paths[at].joint_status();
        let Some(pipe) = self.paths[at].pipe_mut() else {
            return;
        };
        if pipe.sent.has_activity_from(start) {
            self.clock.on_sent(now);
        }
        if !self.failover && pipe.stage == Stage::Open {
            let mut freed = false;
            for chunk in pipe.sent.chunks_from(start) {
                self.streams.on_data_acked(Chunk {
                    fin: false,
                    ..chunk
                });
                freed = true;
            }
            if freed {
                pipe.sent.mark_unkept();
            }
        } else if matches!(
            share,
            Share::Data(Burst {
                duplicate: true,
                ..
            })
        ) {
            let chunks: Vec<_> = pipe.sent.chunks_from(start).collect();
            for (other, path) in self.paths.iter_mut().enumerate() {
                if other != at
                    && path.is_usable()
                    && path.joint_status() == status
                    && let Some(pipe) = path.pipe_mut()
                {
                    crate::scheduler::add_copies(&mut pipe.copies, chunks.iter().copied());
                }
            }
        }
    }

    /// Receive windows must cover the slowest connection, queues included.
    pub(super) fn longest_rtt(&self) -> Duration {
        let measured = self
            .paths
            .iter()
            .filter_map(Path::open_pipe)
            .filter(|pipe| pipe.rtt.first_sample_at.is_some());
        measured
            .map(|pipe| pipe.rtt.smoothed)
            .max()
            .unwrap_or_else(|| self.rtt())
    }
}

/// Writes the frames that concern a connection itself.
fn write_own_frames(batch: &mut Batch<'_>, report: Report, closing: bool) {
    batch.ack();
    // The report is the longest, and the others take a byte each.
    if batch.pipe.stage != Stage::Open || !batch.takes(Frame::Report(report).encoded_len() + 3) {
        return;
    }
    if !batch.pipe.sent.takes_upkeep() {
        return;
    }
    if let Some(answers_echo) = batch.pipe.report_due.take() {
        batch.frame(
            &Frame::Report(Report {
                answers_echo,
                ..report
            }),
            Item::Upkeep,
        );
    }
    if batch.pipe.echo == Echo::Due {
        batch.pipe.echo = Echo::Sent(batch.now);
        batch.frame(&Frame::Echo, Item::Upkeep);
    }
    if std::mem::take(&mut batch.pipe.ping_due) {
        batch.frame(&Frame::Quic(Quic::ImmediateAck), Item::Upkeep);
    }
    if closing && !std::mem::replace(&mut batch.pipe.drain_sent, true) {
        batch.frame(&Frame::Drain, Item::Upkeep);
    }
}
