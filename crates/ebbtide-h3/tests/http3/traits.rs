//! The traits that programs rely on. Auto traits come and go with private fields, and nothing else
//! would notice. These checks fail by not compiling.

use std::fmt::Debug;

use ebbtide_h3::*;

const fn is_shared<T: Debug + Send + Sync + Unpin + 'static>() {}
const fn is_handle<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
const fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

const _: () = {
    is_handle::<Client>();
    is_handle::<ClientConnection>();
    is_handle::<Server>();
    is_handle::<Config>();
    is_handle::<Peer>();
    is_handle::<PendingTunnel>();
    is_handle::<DatagramSender>();
    is_shared::<Body>();
    is_shared::<Tunnel>();
    is_shared::<TunnelSender>();
    is_shared::<TunnelReceiver>();
    is_shared::<CapsuleSender>();
    is_shared::<CapsuleReceiver>();
    is_error::<Error>();

    fn is_send(_: impl Future + Send) {}
    let _futures_can_be_spawned =
        |client: Client,
         connection: ClientConnection,
         server: Server,
         endpoint: ebbtide::Endpoint,
         mut body: Body,
         mut capsules: CapsuleReceiver| {
            is_send(client.send(http::Request::new(String::new())));
            is_send(connection.tunnel(http::Request::new(())));
            is_send(connection.shutdown());
            is_send(server.serve(&endpoint, axum::Router::new()));
            is_send(body.chunk());
            is_send(capsules.recv());
        };
};
