//! A server that accepts one CONNECT-UDP tunnel, and then sends anything on it.

use std::time::Duration;

use ebbtide::Connection;
use ebbtide_h3::{ClientConnection, Config, Protocol, Tunnel};
use http::Request;
use tokio::time::sleep;

use super::{DATA, HEADERS, OPENINGS, SECTIONS, Stream, frame, pair};
use crate::peer::frame::varint;

/// Long enough for a delayed acknowledgement to open the congestion window.
const SETTLING: Duration = Duration::from_millis(200);

pub struct Proxy {
    connection: Connection,
    stream: Stream,
    /// The connection lasts only as long as these.
    _held: (Stream, ClientConnection),
}

impl Proxy {
    /// With the client's end of the tunnel, and its connection.
    pub async fn connect() -> (Self, Tunnel, Connection) {
        let ((near, connection), mut config) = (pair().await, Config::default());
        config.datagrams(true);
        let client = ClientConnection::new(near.clone(), config);
        let [mut control, mut stream]: [Stream; 2] = Default::default();
        let request = Request::connect("https://localhost/").extension(Protocol::CONNECT_UDP);
        let (answer, ()) = tokio::join!(client.tunnel(request.body(()).unwrap()), async {
            control.send = connection.open_uni().await.ok();
            control.write(OPENINGS[0]).await;
            (stream.send, stream.recv) = connection.accept_bi().await.ok().unzip();
            stream.write(&frame(HEADERS, SECTIONS[3])).await;
        });
        let proxy = Self {
            connection,
            stream,
            _held: (control, client),
        };
        (proxy, answer.unwrap().1.expect("a tunnel"), near)
    }

    /// Those that are sent without a pause arrive in one batch.
    pub fn send_datagram(&self, payload: &[u8]) {
        let id = u64::from(self.stream.send.as_ref().expect("it is open").id());
        let datagram = [&varint(id / 4, false)[..], payload].concat();
        self.connection.send_datagram(datagram.into()).unwrap();
    }

    /// It overtakes no datagram, and none overtakes it.
    pub async fn send_capsule(&mut self, kind: u64, value: &[u8]) {
        sleep(SETTLING).await;
        self.stream.write(&frame(DATA, &frame(kind, value))).await;
        sleep(SETTLING).await;
    }

    /// Ends the tunnel, once the client has given up on every gap.
    pub async fn finish(&mut self) {
        sleep(25 * SETTLING).await;
        let send = self.stream.send.as_mut().expect("it is open");
        send.finish().unwrap();
    }
}
