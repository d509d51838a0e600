//! What `--psp` and `--transport psp` mean to `vpn`. Its QUIC connection stays outside PSP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{io, mem};

use ebbtide::Connection;
use socket2::Type;

use super::Station;
use crate::args::TransportChoice;
use crate::client::PathSpec;
use crate::error::{Error, Result};
use crate::serve::host;
use crate::tunnel::Status;
use crate::vpn::VpnArgs;
use crate::vpn::packet::unspecified;
use crate::{console, psp};

/// Takes `--psp` out of `args`, and opens a socket at each IP address that the server listens on.
pub(in crate::vpn) fn listen(
    args: &mut VpnArgs,
    status: &Arc<Status>,
) -> Result<Vec<Arc<Station>>> {
    let (server, mut stations) = (&mut args.server, Vec::<Arc<Station>>::new());
    if !mem::take(&mut server.psp) {
        return Ok(stations);
    }
    let default = server.listen.is_empty().then_some(&host::DEFAULT_ADDRESS);
    let has_v4 = server.listen.iter().any(SocketAddr::is_ipv4);
    for &(mut address) in server.listen.iter().chain(default) {
        if stations
            .iter()
            .all(|other| other.address.ip() != address.ip())
        {
            address.set_port(server.psp_port.unwrap_or(0));
            let station = host::open(address, Type::DGRAM, has_v4)
                .and_then(|socket| Station::new(socket, status.clone()))
                .map_err(|error| psp::cannot_listen(address, &error))?;
            console::note(format_args!("PSP on {}", station.address));
            stations.push(station);
        }
    }
    Ok(stations)
}

/// A client's wish for PSP.
#[derive(Clone)]
pub(in crate::vpn) struct Plan(Option<PathSpec>);

impl Plan {
    /// Takes `--transport psp` out of `args`.
    pub(in crate::vpn) fn of(args: &mut VpnArgs) -> Result<Option<Self>> {
        if psp::client_config(&args.client, &args.common)?.is_none() {
            return Ok(None);
        }
        if args.common.psp_clear_header {
            return Err(Error::usage(
                "the VPN encrypts whole packets; drop --psp-clear-header",
            ));
        }
        #[cfg(feature = "plugins")]
        if !args.common.plugin.is_empty() {
            return Err(Error::usage(
                "no plugin sees packets in PSP tunnel mode; drop --plugin",
            ));
        }
        args.client.transport = TransportChoice::Reverso;
        Ok(Some(Self(args.client.paths.first().cloned())))
    }

    /// A socket beside `connection`. It is bound to no address, so that it outlives a change of one.
    pub(in crate::vpn) fn open(
        &self,
        connection: &Connection,
        status: Arc<Status>,
    ) -> io::Result<Arc<Station>> {
        let any = unspecified(connection.remote_address().ip());
        let socket = host::open((any, 0).into(), Type::DGRAM, true)?;
        #[cfg(target_os = "linux")]
        if let Some(interface) = self.0.as_ref().and_then(PathSpec::interface) {
            socket.bind_device(Some(interface.as_bytes()))?;
        }
        Station::new(socket, status)
    }
}
