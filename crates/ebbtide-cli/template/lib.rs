//! An Ebbtide plugin. `plugin.toml` attaches each of its hooks to a protocol operation.

#![no_std]

use ebbtide_plugin_sdk::{Field, arguments, message_of, plugin};

struct Counter {
    packets: u64,
}

plugin!(
    "../plugin.toml",
    Counter = Counter { packets: 0 },
    [on_sent, on_closed]
);

impl Counter {
    fn on_sent(&mut self) {
        let [_path, packets] = arguments();
        self.packets += packets;
    }

    fn on_closed(&mut self) {
        message_of(&[self.packets, Field::Rtt.get_on(0)]);
    }
}
