//! Forward erasure correction.
//!
//! A *source symbol* is the frames of one packet, after their length. Its path and packet number
//! name it, so protected packets need no frame of their own. A REPAIR frame holds a linear
//! combination of source symbols, and a RECOVERED frame names the packets that were rebuilt.

#![no_std]

mod buffer;
mod decoder;
mod encoder;
mod store;
mod wire;

use ebbtide_plugin_sdk::{Field, arguments, input, output, plugin, recovered, reserve_frame};

use crate::decoder::Decoder;
use crate::encoder::{Encoder, Settings};
use crate::wire::{MAX_PACKET, NAME_LEN, RECOVERED, read_name, write_name};

/// The packets that one RECOVERED frame names. Any more are simply sent again.
const REPORTS: usize = 64;

struct Fec {
    encoder: Encoder,
    decoder: Decoder,
    /// One more than the number of the last packet that held our frames, and its path. No such
    /// packet is a source symbol.
    own_packet: (u64, u64),
    reports: [[u8; NAME_LEN]; REPORTS],
    unreported: usize,
}

plugin!(
    "../plugin.toml",
    Fec = Fec {
        encoder: Encoder::NEW,
        decoder: Decoder::NEW,
        own_packet: (0, 0),
        reports: [[0; NAME_LEN]; REPORTS],
        unreported: 0,
    },
    [
        init,
        start,
        on_timer,
        on_idle,
        on_batch_sent,
        on_sent,
        on_received,
        on_recovered,
        write_repair,
        process_repair,
        write_recovered,
        process_recovered,
    ],
);

impl Fec {
    fn init(&mut self) {
        let [protect, code, window, source, repair] = arguments();
        self.encoder.settings = Settings {
            protects_all: protect == 1,
            is_xor: code == 1,
            in_blocks: window == 1,
            source: source as u32,
            repair: repair as u32,
        };
    }

    fn start(&mut self) {
        Field::MaxPacketSize.set(MAX_PACKET as u64);
        self.encoder.watch(true);
    }

    fn on_timer(&mut self) {
        self.encoder.flush();
    }

    fn on_idle(&mut self) {
        let [is_ending] = arguments();
        self.encoder.on_idle(is_ending == 1);
    }

    fn on_batch_sent(&mut self) {
        self.encoder.on_batch_sent();
    }

    fn on_sent(&mut self) {
        let [path, number, left_room] = arguments();
        self.encoder.on_sent(path, number, left_room == 1);
    }

    fn on_received(&mut self) {
        let [path, number] = arguments();
        if self.own_packet != (number + 1, path) {
            self.decoder.on_source(path, number);
        }
    }

    fn on_recovered(&mut self) {
        let [path, number] = arguments();
        if self.unreported == 0 {
            reserve_frame(RECOVERED, NAME_LEN * REPORTS);
        }
        if let Some(report) = self.reports.get_mut(self.unreported) {
            *report = write_name(path, number);
            self.unreported += 1;
        }
    }

    fn write_repair(&mut self) {
        let [room] = arguments();
        self.encoder.write_repair(room as usize);
    }

    /// Returns whether the frame is malformed.
    fn process_repair(&mut self) -> bool {
        self.note_own_packet();
        self.decoder.on_repair().is_none()
    }

    fn write_recovered(&mut self) {
        let [room] = arguments();
        let count = core::mem::take(&mut self.unreported).min(room as usize / NAME_LEN);
        output(self.reports[..count].as_flattened());
    }

    /// Returns whether the frame is malformed.
    fn process_recovered(&mut self) -> bool {
        self.note_own_packet();
        let mut body = [0; NAME_LEN * REPORTS];
        let len = input(0, &mut body);
        let Some((names, [])) = body.get(..len).map(<[u8]>::as_chunks) else {
            return true;
        };
        for (path, number) in names.iter().map(read_name) {
            recovered(path, number);
        }
        false
    }

    fn note_own_packet(&mut self) {
        let [path, number] = arguments();
        self.own_packet = (number + 1, path);
    }
}
