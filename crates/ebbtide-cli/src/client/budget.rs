//! The memory that one run's trees take, whose size a server may choose.

use std::cell::Cell;

use crate::error::{Error, Kind, Result};
use crate::limits;

/// Nothing is given back, since each entry stays in the report.
#[derive(Default)]
pub(super) struct Budget(Cell<usize>);

impl Budget {
    /// Counts `entries`, and `text` bytes of their names, paths or errors.
    pub(super) fn charge(&self, entries: usize, text: usize) {
        let cost = entries * limits::ENTRY_BYTES + text;
        self.0.set(self.0.get().saturating_add(cost));
    }

    pub(super) fn check(&self) -> Result<()> {
        self.check_room(0)
    }

    /// Whether this listing can be parsed, whatever it holds. Each entry opens with a bracket, and
    /// its name is held twice meanwhile.
    pub(super) fn check_listing(&self, json: &[u8]) -> Result<()> {
        let entries = json.iter().filter(|byte| b"{[".contains(byte)).count();
        self.check_room(
            entries
                .saturating_mul(limits::ENTRY_BYTES)
                .saturating_add(2 * json.len()),
        )
    }

    pub(super) fn check_room(&self, bytes: usize) -> Result<()> {
        if self.0.get().saturating_add(bytes) <= limits::TREE_BYTES {
            return Ok(());
        }
        let message = "the tree has too many entries to keep track of; copy it in parts";
        Err(Error::new(Kind::Protocol, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Entry, EntryKind, Timestamp};

    #[test]
    fn a_million_ordinary_entries_fit_in_one_listing_and_in_the_budget() {
        const MILLION: usize = 1_000_000;
        let modified = Timestamp::new(1_700_000_000, 123_456_789);
        let entry = Entry::new(
            "IMG_20240101_0001.jpg".as_ref(),
            EntryKind::File,
            1 << 20,
            modified,
        );
        let listing = (serde_json::to_string(&entry).unwrap() + ",").repeat(MILLION);
        let (budget, listing) = (Budget::default(), listing.as_bytes());
        assert!(listing.len() <= limits::LISTING_BYTES && budget.check_listing(listing).is_ok());
        // Each has a URL and a path of 100 bytes.
        budget.charge(MILLION, listing.len() + 200 * MILLION);
        assert!(budget.check_listing(&listing[..listing.len() / 5]).is_ok());
        assert!(budget.check_listing(&listing[..listing.len() / 2]).is_err());
    }

    #[test]
    fn the_shortest_entries_take_no_more_than_is_allowed_for() {
        /// The least that an allocator sets aside for a name.
        const NAME: usize = 32;
        assert!(size_of::<(Entry, Option<Entry>)>() + 2 * NAME <= limits::ENTRY_BYTES);
    }
}
