//! Picks the path for each burst. Backups carry data only while no other path works.
//!
//! The one loop has a constant bound, so that a validator can prove that every hook ends.

#![no_std]

use ebbtide_plugin_sdk::{arguments, input_records, plugin};

/// The most paths that a connection can have.
const PATHS: usize = 32;
const WAIT: u64 = u64::MAX;

struct Scheduler {
    in_turn: bool,
    /// One more than the ID of the path that was picked last.
    next_id: u64,
    paths: [[u64; 8]; PATHS],
}

plugin!(
    "../plugin.toml",
    Scheduler = Scheduler {
        in_turn: false,
        next_id: 0,
        paths: [[0; 8]; PATHS],
    },
    [init, choose],
);

impl Scheduler {
    fn init(&mut self) {
        let [policy] = arguments();
        self.in_turn = policy == 1;
    }

    fn choose(&mut self) -> u64 {
        let [count] = arguments();
        input_records(&mut self.paths);
        // The best kind of path wins even when it is full, since then it is worth waiting for.
        let (mut best, mut choice, mut chosen_id) = (u64::MAX, WAIT, 0);
        for index in 0..PATHS {
            let [id, is_backup, is_failing, rtt, _, _, _, room] = self.paths[index];
            let order = match self.in_turn {
                true => id.wrapping_sub(self.next_id),
                false => rtt,
            };
            let is_full = u64::from(room == 0);
            let rank = is_failing << 62 | is_backup << 61 | is_full << 60 | order << 4 >> 4;
            if (index as u64) < count && rank < best {
                (best, chosen_id) = (rank, id);
                choice = if room > 0 { index as u64 } else { WAIT };
            }
        }
        if choice != WAIT {
            self.next_id = chosen_id + 1;
        }
        choice
    }
}
