//! Counts packets, and reports to the application. `ebbtide_plugin::shipped::monitor` reads the
//! reports. There is no loop here, so that a validator can prove that every hook ends.

#![no_std]

use ebbtide_plugin_sdk::{Field, arguments, message_of, plugin};

const FORMAT: u64 = 1;

enum Event {
    Handshake,
    Interval,
    Closed,
}

struct Monitor {
    interval: u64,
    /// The path that sent last.
    path: u64,
    sent: Traffic,
    received: Traffic,
    lost: Traffic,
}

struct Traffic {
    packets: u64,
    bytes: u64,
}

plugin!(
    "../plugin.toml",
    Monitor = Monitor {
        interval: 0,
        path: 0,
        sent: Traffic::NONE,
        received: Traffic::NONE,
        lost: Traffic::NONE,
    },
    [
        init,
        on_timer,
        on_established,
        on_closed,
        on_sent,
        on_received,
        on_lost
    ],
);

impl Monitor {
    fn init(&mut self) {
        let [milliseconds] = arguments();
        self.interval = milliseconds * 1000;
        Field::Timer.set(self.interval);
    }

    fn on_timer(&mut self) {
        self.report(Event::Interval);
        Field::Timer.set(self.interval);
    }

    fn on_established(&mut self) {
        self.report(Event::Handshake);
    }

    fn on_closed(&mut self) {
        self.report(Event::Closed);
    }

    fn on_sent(&mut self) {
        self.path = self.sent.count();
    }

    fn on_received(&mut self) {
        self.received.count();
    }

    fn on_lost(&mut self) {
        self.lost.count();
    }

    fn report(&self, event: Event) {
        message_of(&[
            FORMAT,
            event as u64,
            Field::Side.get(),
            Field::Version.get(),
            Field::Now.get(),
            self.sent.packets,
            self.sent.bytes,
            self.received.packets,
            self.received.bytes,
            self.lost.packets,
            Field::StreamBytesSent.get(),
            Field::StreamBytesResent.get(),
            Field::StreamBytesReceived.get(),
            Field::Rtt.get_on(self.path),
            Field::MinRtt.get_on(self.path),
            Field::CongestionWindow.get_on(self.path),
        ]);
    }
}

impl Traffic {
    const NONE: Self = Self {
        packets: 0,
        bytes: 0,
    };

    /// Adds the packets of this event, and returns their path.
    fn count(&mut self) -> u64 {
        let [path, packets, bytes] = arguments();
        self.packets += packets;
        self.bytes += bytes;
        path
    }
}
