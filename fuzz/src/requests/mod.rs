//! A peer that writes anything on the streams of an HTTP/3 connection.

mod proxy;
mod socket;
mod target;

use std::time::Duration;

use ebbtide::{Connection, Endpoint, EndpointConfig, RecvStream, SendStream};
use ebbtide_h3::{ALPN, ClientConnection, Config};
use ebbtide_sim::{CLIENT, Identity, SERVER};
use tokio::time::{sleep, timeout};

pub use self::proxy::Proxy;
use self::target::{Delivery, Target};
use crate::peer::frame::{big_endian, content, varint};
use crate::{Input, noise, script, steps};

const DATA: u64 = 0;
const HEADERS: u64 = 1;
/// Long enough for all that can happen to have happened, on a clock that skips.
const MOMENT: Duration = Duration::from_millis(2);

/// Field sections: a GET, a POST of 8 bytes, a CONNECT-UDP, a 200, a 200 of 8 bytes, a 103, trailers,
/// and a GET and a 200 that each wait for an entry in the table.
const SECTIONS: [&[u8]; 9] = [
    b"\0\0\xd1\xd7\xc1\x50\x01a",
    b"\0\0\xd4\xd7\xc1\x50\x01a\x54\x018",
    b"\0\0\xcf\xd7\xc1\x50\x01a\x27\x02:protocol\x0bconnect-udp",
    b"\0\0\xd9",
    b"\0\0\xd9\x54\x018",
    b"\0\0\xd8",
    b"\0\0\x21a\x01b",
    b"\x02\0\xd1\xd7\xc1\x50\x01a\x80",
    b"\x02\0\xd9\x80",
];
/// The control stream with settings that allow everything, and QPACK's two streams.
const OPENINGS: [&[u8]; 3] = [b"\0\x04\x09\x01\x50\0\x07\x10\x08\x01\x33\x01", &[2], &[3]];

/// One of the peer's streams. The first three carry requests or responses.
#[derive(Default)]
struct Stream {
    send: Option<SendStream>,
    recv: Option<RecvStream>,
    written: Vec<u8>,
    is_finished: bool,
}

/// Runs on a clock that skips.
pub fn block_on(future: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().start_paused(true).build().unwrap();
    runtime.block_on(future);
}

pub fn run(script: &[u8]) {
    block_on(async {
        let mut steps = steps(script);
        let setup = &mut steps.next().unwrap_or(Input(&[]));
        let (target, is_client) = (Target::default(), setup.flag());
        let (peer, _client) = connect(&target, is_client, setup).await;
        let mut streams: [Stream; 8] = Default::default();
        let openings = OPENINGS.iter().filter(|_| !setup.rarely());
        for (stream, opening) in streams[3..].iter_mut().zip(openings) {
            stream.send = peer.open_uni().await.ok();
            stream.write(opening).await;
        }
        for mut step in steps.take(100) {
            let at = step.below(streams.len());
            if streams[at].send.is_none() {
                streams[at].open(&peer, at < 3, is_client).await;
            }
            streams[at].step(&peer, &mut step).await;
        }
        sleep(10 * MOMENT).await;
        peer.close(0x100u32.into(), b"");
        sleep(MOMENT).await;
        for delivery in target.0.lock().unwrap().iter() {
            let was_sent = streams[..3].iter().any(|stream| stream.explains(delivery));
            assert!(was_sent, "{delivery:?}");
        }
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (side, heads) in [
        (0, [0, 1, 2]),
        (0, [7, 2, 2]),
        (1, [3, 4, 3]),
        (1, [5, 8, 3]),
    ] {
        let heads = [0, 1, 2].map(|at| [at, 0, heads[usize::from(at)]]);
        let rest: [&[u8]; 12] = [
            b"\x04\x08\x3f\xe1\x1f\x41a\x01b",
            b"\x03\x06\x07\x00u=1, i",
            &[0, 2, 8],
            &[1, 2, 8],
            &[2, 4, 1, 5],
            &[2, 4, 0, 9],
            &[2, 12, 2, 1],
            b"\x05\x08\x01",
            &[0, 0, 6],
            &[0, 10],
            &[2, 10],
            b"\x03\x06\x04\x0c",
        ];
        seeds.push(script(
            &[&[&[side][..], &heads[0], &heads[1], &heads[2]], &rest[..]].concat(),
        ));
    }
    seeds.extend(noise(0..20, 1, &[]));
    seeds
}

/// The client and the server of a new QUIC connection.
async fn pair() -> (Connection, Connection) {
    let (mut client, mut server) = (Identity::shared().client(), Identity::shared().server());
    client.alpn(&[ALPN]);
    server.alpn(&[ALPN]);
    let [near, far] = socket::pair(CLIENT, SERVER);
    let near = Endpoint::with_socket(EndpointConfig::default(), None, near).unwrap();
    let far = Endpoint::with_socket(EndpointConfig::default(), Some(server), far).unwrap();
    let accepting = tokio::spawn(async move { far.accept().await.unwrap().await.unwrap() });
    let client = near.connect_with(client, SERVER, "localhost").unwrap();
    (client.await.unwrap(), accepting.await.unwrap())
}

/// The peer's end of a new connection, and the client if that is the target.
async fn connect(
    target: &Target,
    is_client: bool,
    input: &mut Input<'_>,
) -> (Connection, Option<ClientConnection>) {
    let (client, server) = pair().await;
    let mut config = Config::default();
    config.extended_connect(true).datagrams(!input.rarely());
    config.max_field_section_size(input.pick(&[64 << 10, 300]));
    if is_client {
        let client = ClientConnection::new(client, config);
        target.ask(&client);
        return (server, Some(client));
    }
    tokio::spawn(target.clone().serve(server, config));
    (client, None)
}

impl Stream {
    async fn open(&mut self, peer: &Connection, is_request: bool, is_answer: bool) {
        let opened = match (is_request, is_answer) {
            (false, _) => return self.send = peer.open_uni().await.ok(),
            (true, false) => timeout(MOMENT, peer.open_bi()).await,
            (true, true) => timeout(MOMENT, peer.accept_bi()).await,
        };
        (self.send, self.recv) = opened.ok().and_then(Result::ok).unzip();
    }

    async fn step(&mut self, peer: &Connection, input: &mut Input<'_>) {
        let how = input.byte();
        let bytes = match how % 16 {
            0 | 1 => frame(HEADERS, &[input.pick(&SECTIONS), input.rest()].concat()),
            2 | 3 => frame(DATA, &content(0, 0..input.word() as u64)),
            4 => frame(
                DATA,
                &frame(input.number(), &content(0, 0..input.word() as u64)),
            ),
            5 => frame(DATA, input.rest()),
            6 => {
                let kinds = [DATA, HEADERS, 3, 4, 7, 5, 0x0d, 0xf0700, 0xf0701, 0x21];
                frame(input.pick(&kinds), input.rest())
            }
            7 => [input.number(), input.number()]
                .map(|n| varint(n, false))
                .concat(),
            8 | 9 => input.rest().to_vec(),
            other => return self.signal(other, peer, input).await,
        };
        // The pause makes the rest arrive as a chunk of its own.
        let (first, second) = bytes.split_at(usize::from(how / 16).min(bytes.len()));
        for part in [first, second].into_iter().filter(|part| !part.is_empty()) {
            self.write(part).await;
        }
    }

    async fn signal(&mut self, how: u8, peer: &Connection, input: &mut Input<'_>) {
        let code = (0x100 + u32::from(input.byte())).into();
        match (how, &mut self.send, &mut self.recv) {
            (10 | 11, Some(send), _) => self.is_finished |= send.finish().is_ok(),
            (12, ..) => _ = peer.send_datagram(input.rest().to_vec().into()),
            (13, Some(send), _) => _ = send.reset(code),
            (14, _, Some(recv)) => _ = recv.stop(code),
            _ => sleep(Duration::from_millis(input.pick(&[1, 100, 20_000]))).await,
        }
        sleep(MOMENT).await;
    }

    async fn write(&mut self, bytes: &[u8]) {
        if let Some(send) = &mut self.send
            && let Ok(Ok(len)) = timeout(MOMENT, send.write(bytes)).await
        {
            self.written.extend(&bytes[..len]);
            sleep(MOMENT).await;
        }
    }

    /// Whether `delivery` is the start of what this stream carried, or all of it if it claims so.
    fn explains(&self, delivery: &Delivery) -> bool {
        let (frames, cut) = deframe(&self.written);
        let data = frames.iter().chain(&cut).filter(|frame| frame.0 == DATA);
        let content = Vec::from_iter(data.flat_map(|frame| &frame.1).copied());
        let is_whole = self.is_finished && cut.is_none();
        if !delivery.is_tunnel {
            return content.starts_with(&delivery.content)
                && (!delivery.is_whole || is_whole && content == delivery.content);
        }
        let (mut capsules, cut) = deframe(&content);
        capsules.retain(|capsule| capsule.0 != 0);
        capsules.starts_with(&delivery.capsules)
            && (!delivery.is_whole || is_whole && cut.is_none() && capsules == delivery.capsules)
    }
}

fn frame(kind: u64, payload: &[u8]) -> Vec<u8> {
    let header = [kind, payload.len() as u64].map(|field| varint(field, false));
    [&header.concat(), payload].concat()
}

pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let field = bytes.split_off(..1 << (bytes.first()? >> 6))?;
    Some(big_endian(field) & (u64::MAX >> (66 - 8 * field.len())))
}

/// A type and a payload.
pub type Typed = (u64, Vec<u8>);

/// The whole frames or capsules in `bytes`, and what there is of one that is cut short.
pub fn deframe(mut bytes: &[u8]) -> (Vec<Typed>, Option<Typed>) {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let Some((kind, len)) = take_varint(&mut bytes).zip(take_varint(&mut bytes)) else {
            return (frames, Some(Typed::default()));
        };
        match bytes.split_off(..len as usize) {
            Some(payload) => frames.push((kind, payload.to_vec())),
            None => return (frames, Some((kind, bytes.to_vec()))),
        }
    }
    (frames, None)
}
