//! The QUIC carrier: endpoints, connections and their packets.

pub(crate) mod builder;
pub(crate) mod connection;
pub(crate) mod crypto_stream;
pub(crate) mod datagram;
pub(crate) mod endpoint;
pub(crate) mod id_generator;
pub(crate) mod incoming;
pub(crate) mod io;
pub(crate) mod landing;
mod negotiation;
mod psp;
mod run;
pub(crate) mod shard;
