//! A tail-loss probe. No later packet reveals the loss of a flight's last ones, so after a silence
//! this sends one more, sooner than the probe timeout would.

#![no_std]

use ebbtide_plugin_sdk::{Field, arguments, plugin};

struct TailProbe {
    wait_percent: u64,
    /// The path that the timer is for.
    path: u64,
    /// One probe for each silence is enough. After that, the probe timeout backs off as it should.
    has_probed: bool,
}

plugin!(
    "../plugin.toml",
    TailProbe = TailProbe {
        wait_percent: 0,
        path: 0,
        has_probed: false,
    },
    [init, on_sent, on_acked, on_timer],
);

impl TailProbe {
    fn init(&mut self) {
        [self.wait_percent] = arguments();
    }

    fn on_sent(&mut self) {
        [self.path] = arguments();
        self.restart();
    }

    fn on_acked(&mut self) {
        self.has_probed = false;
        self.restart();
    }

    fn restart(&self) {
        let is_waiting = !self.has_probed && Field::BytesInFlight.get_on(self.path) > 0;
        let wait = Field::Rtt.get_on(self.path) * self.wait_percent / 100;
        Field::Timer.set(if is_waiting { wait } else { 0 });
    }

    /// A `post` hook may set the timer, but only a `replace` hook may act on the connection.
    fn on_timer(&mut self) {
        self.has_probed = true;
        Field::Probes.set_on(self.path, 1);
    }
}
