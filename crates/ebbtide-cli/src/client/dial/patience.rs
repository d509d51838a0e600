//! The timeouts that follow from `--timeout`.

use std::time::Duration;

use crate::limits;

/// How long the user is willing to wait. `None` is for ever.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub(crate) first_connection: Option<Duration>,
    pub(crate) stall: Option<Duration>,
}

impl Patience {
    pub(super) fn new(chosen: Option<Duration>) -> Self {
        let or = |default| Some(chosen.unwrap_or(default)).filter(|limit| !limit.is_zero());
        Self {
            first_connection: or(limits::CONNECT_TIMEOUT),
            stall: or(limits::STALL_TIMEOUT),
        }
    }

    /// Ends a little before patience does, so that the handshake can still say what went wrong.
    pub(super) fn handshake_timeout(self) -> Duration {
        let limit = self.first_connection.unwrap_or(Duration::MAX);
        limit.min(limits::CONNECT_TIMEOUT).mul_f32(0.9)
    }

    /// Short enough that a dead connection is replaced before the transfer is given up.
    pub(super) fn idle_timeout(self) -> Duration {
        let third = self.stall.map_or(Duration::MAX, |stall| stall / 3);
        third.clamp(limits::MIN_IDLE_TIMEOUT, limits::CLIENT_IDLE_TIMEOUT)
    }

    /// Two keep-alives' time, after which a tunnel looks for another connection.
    pub(crate) fn silence(self) -> Duration {
        self.idle_timeout() / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_connection_is_replaced_within_one_to_ten_seconds() {
        let idle = |timeout: Option<u64>| {
            Patience::new(timeout.map(Duration::from_secs))
                .idle_timeout()
                .as_secs()
        };
        assert_eq!([None, Some(0), Some(9), Some(1)].map(idle), [10, 10, 3, 1]);
    }
}
