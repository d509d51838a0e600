//! The protocol's behaviour on a simulated network.

mod delivery;
mod zero_copy;
