//! Makes a task that reads or writes without ever waiting yield to the others, as tokio's own
//! sockets do.

use std::task::{Context, Poll, ready};

use tokio::task::coop;

/// Calls that together spend one unit of the task's budget. A short request makes fewer, and so
/// pays only for counting them.
const CALLS_PER_UNIT: u8 = 8;

/// The calls on one half of a stream since it last spent anything.
#[derive(Debug, Default)]
pub(crate) struct Budget(u8);

impl Budget {
    #[inline]
    pub(crate) fn poll_spend(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.0 == CALLS_PER_UNIT {
            ready!(coop::poll_proceed(cx)).made_progress();
            self.0 = 0;
        }
        self.0 += 1;
        Poll::Ready(())
    }
}
