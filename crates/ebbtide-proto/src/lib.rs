//! Sans-I/O QUIC with contiguous zero-copy receive.

pub mod congestion;
