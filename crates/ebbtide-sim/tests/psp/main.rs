//! QUIC inside PSP on a simulated network.

mod delivery;
mod keys;
mod paths;
mod rejection;
mod support;
