//! TCPLS sessions over simulated TCP connections, and against stock rustls.

mod delivery;
mod failover;
mod handshake;
mod joins;
mod limits;
mod net;
mod options;
mod paths;
mod plain;
mod rules;
mod stock;
mod traffic;
