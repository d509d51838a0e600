//! What an endpoint does when its peer, or the network, breaks the rules.
//!
//! `peer` forges and decodes packets with no code of the product's. The other modules are tests.

mod floods;
mod peer;

mod caps;
mod frame_rules;
mod handshake_rules;
mod hazards;
mod multipath;
mod negotiation;
mod noise;
mod sender_rules;
