//! HTTP/3 over real endpoints on loopback.

mod bodies;
mod early_data;
mod limits;
mod priorities;
mod protocol;
mod raw;
mod requests;
mod shutdown;
mod support;
mod traits;
mod tunnels;
