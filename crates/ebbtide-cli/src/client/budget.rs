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

    /// Whether a listing of this length can be parsed, whatever it holds.
    pub(super) fn check_listing(&self, len: usize) -> Result<()> {
        self.check_room(len * limits::LISTING_EXPANSION)
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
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
    use crate::protocol::{Entry, EntryKind, Listing, Timestamp};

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
        let listing = MILLION * (serde_json::to_vec(&entry).unwrap().len() + 1);
        let budget = Budget::default();
        assert!(listing <= limits::LISTING_BYTES && budget.check_listing(listing).is_ok());
        // Each has a URL and a path of 100 bytes.
        budget.charge(MILLION, listing + 200 * MILLION);
        assert!(budget.check().is_ok() && budget.check_listing(listing / 2).is_err());
    }

    #[test]
    fn the_shortest_entries_take_no_more_than_is_allowed_for() {
        /// The least that an allocator sets aside for a name.
        const NAME: usize = 32;
        let shortest = r#"["a",null,"file",0,"0"],"#;
        let json = format!("[1,[{}]]", shortest.trim_end_matches(','));
        assert_eq!(
            serde_json::from_str::<Listing>(&json)
                .unwrap()
                .entries
                .len(),
            1
        );
        let taken = shortest.len() + size_of::<Entry>() + NAME;
        assert!(taken <= shortest.len() * limits::LISTING_EXPANSION);
        assert!(size_of::<(Entry, Option<Entry>)>() + 2 * NAME <= limits::ENTRY_BYTES);
    }
}
