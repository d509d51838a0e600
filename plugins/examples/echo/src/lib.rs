//! A new frame type. An ECHO frame holds a kind and a time; a question is answered with its time.

#![no_std]

use ebbtide_plugin_sdk::{Field, arguments, input, message_of, output, plugin, reserve_frame};

const ECHO: u64 = 0xebb7_1dec;
const QUESTION: u8 = 0;
const ANSWER: u8 = 1;

struct Echo {
    /// The time to send in the next frame of each kind. A peer cannot make this grow.
    due: [Option<u64>; 2],
}

plugin!(
    "../plugin.toml",
    Echo = Echo { due: [None; 2] },
    [ask, write, process, on_lost]
);

impl Echo {
    /// The application calls this.
    fn ask(&mut self) {
        self.queue(QUESTION, Field::Now.get());
    }

    fn queue(&mut self, kind: u8, time: u64) {
        if self.due[usize::from(kind)].replace(time).is_none() {
            reserve_frame(ECHO, 9);
        }
    }

    /// Runs once for each reservation. The result comes back if the frame is lost.
    fn write(&mut self) -> u64 {
        for kind in [ANSWER, QUESTION] {
            if let Some(time) = self.due[usize::from(kind)].take() {
                output(&[kind]);
                output(&time.to_be_bytes());
                return time << 1 | u64::from(kind);
            }
        }
        0
    }

    fn on_lost(&mut self) {
        let [tag] = arguments();
        self.queue(tag as u8 & 1, tag >> 1);
    }

    /// Returns whether the frame is malformed, which closes the connection.
    fn process(&mut self) -> bool {
        let mut body = [0; 9];
        let len = input(0, &mut body);
        let [kind, time @ ..] = body;
        let time = u64::from_be_bytes(time);
        match (len, kind) {
            (9, QUESTION) => self.queue(ANSWER, time),
            (9, ANSWER) => message_of(&[Field::Now.get().saturating_sub(time)]),
            _ => return true,
        }
        false
    }
}
