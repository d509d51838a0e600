//! Flow-control and reset signals, from the queue to frames and back when those are lost.

use std::time::{Duration, Instant};

use super::recv::State;
use super::{Dir, StreamId, Streams};
use crate::wire::frame::Frame;

/// A signal to send. Its values are read when it leaves, so a retransmission is never stale.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Control {
    MaxData,
    MaxStreamData(StreamId),
    MaxStreams(Dir),
    Reset(StreamId),
    Stop(StreamId),
    DataBlocked,
    StreamDataBlocked(StreamId),
    StreamsBlocked(Dir),
}

impl Control {
    /// A type and three varints.
    pub(crate) const MAX_FRAME_LEN: usize = 25;
}

impl Streams {
    #[inline]
    pub(crate) fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    /// Takes the next signal that still needs sending, with its frame.
    pub(crate) fn next_control(
        &mut self,
        now: Instant,
        rtt: Duration,
    ) -> Option<(Control, Frame<'static>)> {
        loop {
            let control = self.control.pop_front()?;
            if let Some(frame) = self.frame_for(control, now, rtt) {
                return Some((control, frame));
            }
        }
    }

    pub(crate) fn on_control_lost(&mut self, control: Control) {
        self.control.push_back(control);
    }

    pub(crate) fn on_control_acked(&mut self, control: Control) {
        if let Control::Reset(id) = control
            && let Some(reset) = self
                .sender
                .streams
                .get_mut(&id)
                .and_then(|s| s.reset.as_mut())
        {
            reset.acked = true;
            self.close_if_abandoned(id);
        }
    }

    fn frame_for(
        &mut self,
        control: Control,
        now: Instant,
        rtt: Duration,
    ) -> Option<Frame<'static>> {
        let (sender, receiver) = (&self.sender, &mut self.receiver);
        match control {
            Control::MaxData => {
                let wanted = receiver.window.wanted_size(receiver.credited, now, rtt);
                receiver.grow(wanted, &self.config);
                Some(Frame::MaxData(
                    receiver.window.advance(receiver.credited, 0),
                ))
            }
            Control::MaxStreamData(id) => self
                .grant(id, now, rtt)
                .map(|limit| Frame::MaxStreamData(id, limit)),
            Control::MaxStreams(dir) => {
                let count = &mut self.remote[dir as usize];
                (count.limit, count.update_queued) = (count.next_limit(), false);
                Some(Frame::MaxStreams(dir, count.limit))
            }
            Control::Reset(id) => {
                let stream = sender.streams.get(&id)?;
                let code = stream.reset.filter(|reset| !reset.acked)?.code;
                Some(Frame::ResetStream {
                    id,
                    code,
                    final_size: stream.buffer.sent(),
                })
            }
            Control::Stop(id) => match receiver.streams.get(&id)?.state {
                State::Stopped(code) => Some(Frame::StopSending { id, code }),
                State::Open | State::Reset(_) => None,
            },
            Control::DataBlocked => {
                (sender.sent >= sender.limit).then_some(Frame::DataBlocked(sender.limit))
            }
            Control::StreamDataBlocked(id) => {
                let stream = sender.streams.get(&id)?;
                let blocked = stream.buffer.sent() >= stream.limit && stream.buffer.unsent() > 0;
                blocked.then_some(Frame::StreamDataBlocked(id, stream.limit))
            }
            Control::StreamsBlocked(dir) => {
                let count = &self.local[dir as usize];
                count
                    .blocked
                    .then_some(Frame::StreamsBlocked(dir, count.limit))
            }
        }
    }

    /// Raises a stream's limit. Its window grows only to two thirds of the connection's, so that
    /// one unread stream cannot block all others.
    fn grant(&mut self, id: StreamId, now: Instant, rtt: Duration) -> Option<u64> {
        let stream = self.receiver.streams.get_mut(&id)?;
        if stream.state != State::Open || stream.final_size.is_some() {
            return None;
        }
        let read = stream.buffer.read_offset();
        stream.window.round_trips = self.receiver.window.round_trips;
        let wanted = stream.window.wanted_size(read, now, rtt);
        if wanted > stream.window.size {
            self.receiver
                .grow(wanted.saturating_add(wanted / 2), &self.config);
            self.return_credit(0);
        }
        let ceiling = self.receiver.window.size / 3 * 2;
        let stream = self.receiver.streams.get_mut(&id)?;
        stream.window.size = stream.window.size.max(wanted.min(ceiling));
        Some(stream.window.advance(read, stream.buffer.reserved_until()))
    }
}
