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

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::testing;

    #[tokio::test]
    async fn unsent_datagrams_beyond_four_mebibytes_are_dropped() {
        let (server, _) = testing::server(testing::patient());
        let mut transport = TransportConfig::default();
        tune(&mut transport);
        let accepted = async { server.accept().await.unwrap().await };
        let (client, _accepted) = tokio::join!(testing::connect(&server, transport), accepted);
        // None leaves meanwhile, since this task never yields.
        let queued = (0..8192).take_while(|_| {
            client
                .send_datagram(Bytes::from_static(&[0; 1024]))
                .unwrap();
            client.stats().datagrams_dropped_sending == 0
        });
        assert!((3600..=4096).contains(&queued.count()));
    }
}
