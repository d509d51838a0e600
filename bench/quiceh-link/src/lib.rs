//! The real itertools, for any other crate that Cargo resolves to this stand-in.

pub use upstream::*;
