//! noq as a peer, with multipath on in every case.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use noq::{self as stack, Connection, PathError, PathId, PathStatus, TransportConfig};

mod quinn_family;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    quinn_family::run().await
}

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport.max_concurrent_multipath_paths(4);
    transport
}

async fn open_path(connection: &Connection, remote: SocketAddr, backup: bool) -> Result<()> {
    connection.handshake_confirmed().await?;
    let path = loop {
        match connection.open_path(remote, PathStatus::Available).await {
            // noq has no event for the arrival of a path's connection IDs.
            Err(PathError::RemoteCidsExhausted) => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            opened => break opened?,
        }
    };
    // noq tells its peer of a change of status, but not of the first.
    if backup {
        path.set_status(PathStatus::Backup)?;
    }
    Ok(())
}

fn close_first_path(connection: &Connection) -> Result<()> {
    let path = connection.path(PathId::ZERO).context("it has gone")?;
    Ok(path.close()?)
}
