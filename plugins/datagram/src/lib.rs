//! Unreliable messages. A MESSAGE frame's body is a zero byte of flags, and then the message. It is
//! congestion controlled, and never sent again.

#![no_std]

use ebbtide_plugin_sdk::{Field, arguments, input, message, output, plugin, reserve_frame};

const MESSAGE: u64 = 0xebb7_1de9;
const FLAGS: [u8; 1] = [0];
const MAX_SIZE: usize = 1500;
const QUEUE: usize = 128;

enum Sent {
    Queued,
    TooLarge,
    Full,
}

struct Datagrams {
    /// A ring, with one reservation for each message in it.
    queue: [(usize, [u8; MAX_SIZE]); QUEUE],
    first: usize,
    waiting: usize,
}

plugin!(
    "../plugin.toml",
    Datagrams = Datagrams {
        queue: [(0, [0; MAX_SIZE]); QUEUE],
        first: 0,
        waiting: 0,
    },
    [send, max_size, write, process],
);

impl Datagrams {
    fn max_size(&mut self) -> u64 {
        (Field::MaxFrameSize.get() - FLAGS.len() as u64).min(MAX_SIZE as u64)
    }

    fn send(&mut self) -> u64 {
        if input(0, &mut []) as u64 > self.max_size() {
            return Sent::TooLarge as u64;
        }
        if self.waiting == QUEUE {
            return Sent::Full as u64;
        }
        let (len, bytes) = &mut self.queue[(self.first + self.waiting) % QUEUE];
        *len = input(0, bytes);
        self.waiting += 1;
        reserve_frame(MESSAGE, FLAGS.len() + *len);
        Sent::Queued as u64
    }

    /// A message is dropped if the MTU has fallen below it since it was queued.
    fn write(&mut self) {
        let [room] = arguments();
        let (len, bytes) = &self.queue[self.first % QUEUE];
        if FLAGS.len() + len <= room as usize {
            output(&FLAGS);
            output(&bytes[..*len]);
        }
        self.first = (self.first + 1) % QUEUE;
        self.waiting -= 1;
    }

    /// Returns whether the frame is malformed.
    fn process(&mut self) -> bool {
        let mut body = [0; FLAGS.len() + MAX_SIZE];
        let len = input(0, &mut body);
        let content = body.get(..len).and_then(|body| body.strip_prefix(&FLAGS));
        content.map(message).is_none()
    }
}
