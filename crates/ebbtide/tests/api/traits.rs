//! The traits that programs rely on. Auto traits come and go with private fields, and nothing else
//! would notice. These checks fail by not compiling.

use std::error::Error;
use std::fmt::Debug;

use ebbtide::*;

const fn is_shared<T: Debug + Send + Sync + Unpin + 'static>() {}
const fn is_handle<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
const fn is_error<T: Error + Send + Sync + 'static>() {}
const fn is_movable<T: Debug + Send + 'static>() {}

const _: () = {
    is_handle::<Endpoint>();
    is_handle::<Connection>();
    is_handle::<tcpls::Tcpls>();
    is_handle::<EndpointConfig>();
    is_handle::<ClientConfig>();
    is_handle::<ServerConfig>();
    is_handle::<TransportConfig>();
    is_handle::<tcpls::Config>();
    is_handle::<PathOptions>();
    is_handle::<PathEvent>();
    is_handle::<ConnectionStats>();
    is_handle::<HandshakeInfo>();
    is_shared::<Incoming>();
    is_shared::<Connecting>();
    is_shared::<SendStream>();
    is_shared::<RecvStream>();
    is_shared::<PathEvents>();
    is_shared::<psp::MasterKeys>();
    is_shared::<psp::Sender>();
    is_shared::<psp::Receiver>();
    is_shared::<ebbtide_proto::Endpoint>();
    is_movable::<ebbtide_proto::Connection>();
    is_movable::<ebbtide_proto::Incoming>();
    is_error::<ConfigError>();
    is_error::<ConnectError>();
    is_error::<ConnectionError>();
    is_error::<ExportError>();
    is_error::<MigrateError>();
    is_error::<PathError>();
    is_error::<ReadError>();
    is_error::<RetryError>();
    is_error::<SendDatagramError>();
    is_error::<WriteError>();
    is_error::<tcpls::OptionError>();

    fn is_send(_: impl Future + Send) {}
    let _futures_can_be_spawned = |endpoint: Endpoint,
                                   connection: Connection,
                                   mut send: SendStream,
                                   mut recv: RecvStream,
                                   controls: tcpls::Tcpls,
                                   connecting: Connecting| {
        is_send(endpoint.accept());
        is_send(endpoint.wait_idle());
        is_send(connecting.into_0rtt());
        is_send(connection.open_bi());
        is_send(connection.accept_bi());
        is_send(connection.read_datagram());
        is_send(connection.send_datagram_wait(bytes::Bytes::new()));
        is_send(connection.open_path(&PathOptions::new()));
        is_send(connection.close_gracefully(VarInt::MAX, b"", Default::default()));
        is_send(connection.closed());
        is_send(send.write_all(b""));
        is_send(send.stopped());
        is_send(recv.read_contiguous(1));
        is_send(recv.read_to_end(1));
        is_send(controls.notice());
        is_send(controls.migrate(&PathOptions::new()));
    };
};
