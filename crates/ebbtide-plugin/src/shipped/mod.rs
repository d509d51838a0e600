//! The plugins that come with Ebbtide. Their source is in the repository's `plugins/`.

pub mod datagram;
pub mod monitor;

/// Reports a connection's metrics; see [`monitor`].
pub const MONITOR: &[u8] = include_bytes!("../../modules/monitor.wasm");
/// Unreliable messages in a frame type of their own; see [`datagram`].
pub const DATAGRAM: &[u8] = include_bytes!("../../modules/datagram.wasm");
/// Shares data among paths by lowest round-trip time, or in turn.
pub const SCHEDULER: &[u8] = include_bytes!("../../modules/scheduler.wasm");
/// CUBIC congestion control.
pub const CONGESTION: &[u8] = include_bytes!("../../modules/congestion.wasm");
/// Forward erasure correction. It needs both [`Permission`](crate::Permission)s.
pub const FEC: &[u8] = include_bytes!("../../modules/fec.wasm");

/// All of them, by name.
pub const ALL: &[(&str, &[u8])] = &[
    ("monitor", MONITOR),
    ("datagram", DATAGRAM),
    ("scheduler", SCHEDULER),
    ("congestion", CONGESTION),
    ("fec", FEC),
];

/// The file of the one that has this name.
pub fn get(name: &str) -> Option<&'static [u8]> {
    Some(ALL.iter().find(|(known, _)| *known == name)?.1)
}
