//! quinn as a peer.

use std::net::SocketAddr;

use anyhow::{Result, bail};
use quinn::{self as stack, Connection, TransportConfig};

mod quinn_family;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    quinn_family::run().await
}

fn transport() -> TransportConfig {
    TransportConfig::default()
}

async fn open_path(_: &Connection, _: SocketAddr, _: bool) -> Result<()> {
    bail!("quinn has no multipath")
}

fn close_first_path(_: &Connection) -> Result<()> {
    bail!("quinn has no multipath")
}
