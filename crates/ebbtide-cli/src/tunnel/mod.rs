//! What both ends of `forward` and `vpn` share. `docs/forward.md` and `docs/vpn.md` are the manuals.

pub(crate) mod datagram;
mod order;
pub(crate) mod splice;
mod status;
mod target;

use std::sync::{Mutex, MutexGuard, PoisonError};

use ebbtide::TransportConfig;
use http::HeaderName;

pub(crate) use self::status::{Dropped, Status};
pub(crate) use self::target::Target;
use crate::limits;

/// RFC 9297, section 3.4.
pub(crate) const CAPSULE_PROTOCOL: HeaderName = HeaderName::from_static("capsule-protocol");
/// RFC 9209.
pub(crate) const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
/// The default template of RFC 9484, section 3, for any target and protocol.
pub(crate) const IP_PATH: &str = "/.well-known/masque/ip/*/*/";

/// Suits either end's connections to tunnels.
pub(crate) fn tune(transport: &mut TransportConfig) {
    transport
        .max_idle_timeout(Some(limits::TUNNEL_IDLE_TIMEOUT))
        .datagram_send_buffer(limits::DATAGRAM_QUEUE_BYTES);
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
