//! CUBIC (RFC 9438), with HyStart++ (RFC 9406). Windows are in bytes, and times in microseconds.

#![no_std]

use ebbtide_plugin_sdk::{Field, arguments, plugin};

const PATHS: usize = 32;
/// RFC 9438 §5.1, §4.6 and §4.3.
const C: f64 = 0.4;
const BETA: f64 = 0.7;
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
const MAX_WINDOW: f64 = (1u64 << 40) as f64;

const START: u64 = 0;
const ACK: u64 = 1;
const LOSS: u64 = 2;
const MARK: u64 = 3;
const FALSE_LOSS: u64 = 4;

struct Signal {
    now: u64,
    mtu: f64,
    rtt: u64,
    bytes: f64,
    sent_at: u64,
    sample: u64,
}

struct Controller([Path; PATHS]);

#[derive(Clone, Copy)]
struct Path {
    id: u64,
    /// 0 for an entry that is free.
    heard_at: u64,
    cubic: Cubic,
    /// The state before the last loss, which may yet prove false. Its window is 0 if there is none.
    undo: Cubic,
}

#[derive(Clone, Copy)]
struct Cubic {
    window: f64,
    /// 0 during the first slow start.
    threshold: f64,
    /// Packets that left before this are from before the last reduction.
    recovered_from: u64,
    plateau: f64,
    before_reduction: f64,
    /// The window that Reno would have; 0 until congestion avoidance draws a new curve.
    reno: f64,
    /// Seconds until the curve reaches the plateau, and then negative.
    to_plateau: f64,
    last_ack: u64,
    start: HyStart,
}

#[derive(Clone, Copy)]
struct HyStart {
    round_began: u64,
    samples: u64,
    /// The least sample of this round and of the last, or 0.
    least: u64,
    last_least: u64,
    /// During conservative slow start, the delay that began it, and its rounds so far.
    baseline: u64,
    careful_rounds: u64,
}

plugin!(
    "../plugin.toml",
    Controller = Controller([Path::FREE; PATHS]),
    [on_signal]
);

impl Controller {
    fn on_signal(&mut self) {
        let [kind, id, now, mtu, rtt, bytes, sent_at, flag, sample] = arguments();
        let signal = Signal {
            now,
            mtu: mtu as f64,
            rtt,
            bytes: bytes as f64,
            sent_at,
            sample,
        };
        let path = self.path(id);
        if kind == START || path.heard_at == 0 || path.id != id {
            *path = Path { id, ..Path::FREE };
            // This is the initial window, or on a live connection what it has grown to.
            path.cubic.window = Field::CongestionWindow.get_on(id) as f64;
        }
        path.heard_at = now + 1;
        let Path { cubic, undo, .. } = path;
        let is_news = sent_at >= cubic.recovered_from;
        match kind {
            ACK if is_news && flag == 1 => cubic.grow(&signal),
            LOSS | MARK if is_news => {
                *undo = *cubic;
                cubic.reduce(&signal);
            }
            // §4.9.2
            FALSE_LOSS if undo.window >= cubic.window => *cubic = *undo,
            _ => {}
        }
        if kind == MARK || kind == FALSE_LOSS {
            undo.window = 0.0;
        }
        if kind == LOSS && flag == 1 {
            // Persistent congestion (RFC 9002 §7.6.2).
            (cubic.window, cubic.plateau, cubic.reno) = (0.0, 0.0, 0.0);
            cubic.recovered_from = 0;
        }

        cubic.window = cubic.window.max(2.0 * signal.mtu).min(MAX_WINDOW);
        let gain = if cubic.is_starting() { 2.0 } else { 1.25 };
        let rate = gain * cubic.window / seconds(rtt.max(1));
        Field::CongestionWindow.set_on(id, cubic.window as u64);
        Field::PacingRate.set_on(id, (rate as u64).clamp(1, 1 << 50));
    }

    /// A path's entry, or else the one that has been silent for longest.
    fn path(&mut self, id: u64) -> &mut Path {
        let is_it = |path: &Path| path.heard_at > 0 && path.id == id;
        let stalest = || (0..PATHS).min_by_key(|at| self.0[*at].heard_at);
        let at = self.0.iter().position(is_it).or_else(stalest);
        &mut self.0[at.unwrap_or(0)]
    }
}

impl Path {
    const FREE: Self = Self {
        id: 0,
        heard_at: 0,
        cubic: Cubic::ZERO,
        undo: Cubic::ZERO,
    };
}

impl Cubic {
    const ZERO: Self = Self {
        window: 0.0,
        threshold: 0.0,
        recovered_from: 0,
        plateau: 0.0,
        before_reduction: 0.0,
        reno: 0.0,
        to_plateau: 0.0,
        last_ack: 0,
        start: HyStart {
            round_began: 0,
            samples: 0,
            least: 0,
            last_least: 0,
            baseline: 0,
            careful_rounds: 0,
        },
    };

    fn is_starting(&self) -> bool {
        self.threshold == 0.0 || self.window < self.threshold
    }

    fn grow(&mut self, ack: &Signal) {
        if self.threshold == 0.0 {
            match self.start.gain(ack) {
                Some(gain) => self.window += gain * ack.bytes,
                None => self.threshold = self.window,
            }
        } else if self.is_starting() {
            self.window = self.threshold.min(self.window + ack.bytes);
        } else {
            self.avoid_congestion(ack);
        }
    }

    /// §4.2 to §4.5.
    fn avoid_congestion(&mut self, ack: &Signal) {
        if self.reno == 0.0 {
            self.plateau = self.plateau.max(self.window);
            self.to_plateau = cube_root((self.plateau - self.window) / (C * ack.mtu));
            (self.reno, self.last_ack) = (self.window, ack.now);
        }
        // Time counts only while the window is in use.
        self.to_plateau -= seconds(ack.now.saturating_sub(self.last_ack.max(ack.sent_at)));
        self.last_ack = ack.now;

        let part = (ack.bytes / self.window).min(1.0);
        let is_catching_up = self.reno < self.before_reduction;
        self.reno += part * ack.mtu * if is_catching_up { ALPHA } else { 1.0 };
        let curve = |left: f64| self.plateau - C * ack.mtu * left * left * left;
        if curve(self.to_plateau) < self.reno {
            self.window = self.window.max(self.reno);
        } else {
            let gap = curve(self.to_plateau - seconds(ack.rtt)) - self.window;
            self.window += part * gap.max(0.0).min(self.window / 2.0);
        }
    }

    /// §4.6 and §4.7.
    fn reduce(&mut self, signal: &Signal) {
        let is_falling = self.window < self.plateau;
        self.plateau = self.window * if is_falling { (1.0 + BETA) / 2.0 } else { 1.0 };
        self.before_reduction = self.window;
        self.window = (BETA * self.window).max(2.0 * signal.mtu);
        (self.threshold, self.reno) = (self.window, 0.0);
        self.recovered_from = signal.now + 1;
    }
}

impl HyStart {
    /// RFC 9406 §4.2: the share of acknowledged bytes to add, until slow start is over.
    fn gain(&mut self, ack: &Signal) -> Option<f64> {
        if ack.sent_at >= self.round_began {
            self.careful_rounds += u64::from(self.baseline > 0);
            (self.last_least, self.least, self.samples) = (self.least, 0, 0);
            self.round_began = ack.now;
        }
        if ack.sample > 0 {
            self.samples += 1;
            if self.least == 0 || ack.sample < self.least {
                self.least = ack.sample;
            }
        }
        if self.samples >= 8 && self.last_least > 0 {
            let rise = (self.last_least / 8).clamp(4000, 16_000);
            if self.least < self.baseline {
                self.baseline = 0;
            } else if self.baseline == 0 && self.least >= self.last_least + rise {
                (self.baseline, self.careful_rounds) = (self.least, 0);
            }
        }
        match self.baseline {
            0 => Some(1.0),
            _ => (self.careful_rounds < 5).then_some(0.25),
        }
    }
}

fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}

/// Newton's method, from a third of the exponent.
fn cube_root(x: f64) -> f64 {
    if x <= 0.0 {
        return 0.0;
    }
    let guess = f64::from_bits(x.to_bits() / 3 + (682 << 52));
    (0..4).fold(guess, |root, _| (2.0 * root + x / (root * root)) / 3.0)
}
