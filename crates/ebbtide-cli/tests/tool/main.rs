//! Runs the real binary, on loopback and in temporary folders.

mod access;
mod algorithms;
mod balancers;
mod certificates;
mod command_line;
mod confinement;
mod crashes;
mod download;
mod forward;
mod http;
mod limits;
mod operations;
mod paths;
mod perf;
#[cfg(feature = "plugins")]
mod plugins;
mod psp;
mod stored;
mod support;
mod tcpls;
mod trees;
#[cfg(feature = "plugins")]
mod trust;
mod upload;
