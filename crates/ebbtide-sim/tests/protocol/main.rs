//! The protocol's behaviour on a simulated network.

mod churn;
mod congestion;
mod datagrams;
mod delivery;
mod failover;
mod handshake;
mod lifecycle;
mod limits;
mod load;
mod migration;
mod multipath;
mod path;
mod resumption;
mod scheduling;
mod short_header;
mod streams;
mod support;
mod traces;
mod zero_copy;
