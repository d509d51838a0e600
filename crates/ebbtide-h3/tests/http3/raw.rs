//! A peer that writes HTTP/3 byte by byte, sharing no code with the crate.

use bytes::Buf;
use ebbtide::{Connection, ConnectionError, ReadError, RecvStream, SendStream};
use ebbtide_h3::{ClientConnection, Code, Config};

use crate::support::Net;

pub(crate) const DATA: u64 = 0;
pub(crate) const HEADERS: u64 = 1;
pub(crate) const SETTINGS: u64 = 4;
pub(crate) const GOAWAY: u64 = 7;
pub(crate) const PRIORITY_UPDATE: u64 = 0xf0700;
pub(crate) const RESERVED: u64 = 0x21 + 0x1f * 1000;

/// The longest encoding, which is valid for every value.
pub(crate) fn varint(value: u64) -> Vec<u8> {
    (value | 3 << 62).to_be_bytes().to_vec()
}

pub(crate) fn frame(kind: u64, payload: &[u8]) -> Vec<u8> {
    [&varint(kind), &varint(payload.len() as u64), payload].concat()
}

/// Field lines with literal names and values of under 127 bytes.
pub(crate) fn lines(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut out = Vec::new();
    for (name, value) in fields {
        match name.len() as u8 {
            len @ ..7 => out.push(0x20 | len),
            len => out.extend([0x27, len - 7]),
        }
        out.extend(name.bytes().chain([value.len() as u8]).chain(value.bytes()));
    }
    out
}

pub(crate) fn headers(fields: &[(&str, &str)]) -> Vec<u8> {
    frame(HEADERS, &[vec![0, 0], lines(fields)].concat())
}

pub(crate) fn target<'a>(method: &'a str, path: &'a str) -> [(&'a str, &'a str); 4] {
    [
        (":method", method),
        (":scheme", "https"),
        (":authority", "localhost"),
        (":path", path),
    ]
}

pub(crate) fn head(method: &str, path: &str, fields: &[(&str, &str)]) -> Vec<u8> {
    headers(&[&target(method, path), fields].concat())
}

pub(crate) struct Raw {
    pub(crate) quic: Connection,
    /// Kept open, since closing a control or QPACK stream is an error.
    pub(crate) sent: Vec<SendStream>,
    received: Vec<RecvStream>,
}

impl Raw {
    pub(crate) fn silent(quic: Connection) -> Self {
        Self {
            quic,
            sent: Vec::new(),
            received: Vec::new(),
        }
    }

    /// Opens the control stream, with empty settings.
    pub(crate) async fn new(quic: Connection) -> Self {
        let mut raw = Self::silent(quic);
        raw.uni(&[0, 4, 0]).await;
        raw
    }

    pub(crate) async fn client(net: &Net) -> Self {
        Self::new(net.connect_quic().await).await
    }

    /// A raw server, with a real client connected to it.
    pub(crate) async fn server(config: Config) -> (Self, ClientConnection) {
        let net = Net::new();
        let accept = async { net.server.accept().await.unwrap().await.unwrap() };
        let (server, client) = tokio::join!(accept, net.connect_quic());
        (
            Self::new(server).await,
            ClientConnection::new(client, config),
        )
    }

    pub(crate) async fn uni(&mut self, bytes: &[u8]) {
        let mut stream = self.quic.open_uni().await.unwrap();
        stream.write_all(bytes).await.unwrap();
        self.sent.push(stream);
    }

    pub(crate) async fn control(&mut self, bytes: &[u8]) {
        self.sent[0].write_all(bytes).await.unwrap();
    }

    /// Starts a request, and leaves it unfinished.
    pub(crate) async fn open(&self, bytes: &[u8]) -> Stream {
        let mut stream = Stream::from(self.quic.open_bi().await.unwrap());
        stream.write(bytes).await;
        stream
    }

    pub(crate) async fn request(&self, bytes: &[u8]) -> Stream {
        let mut stream = self.open(bytes).await;
        stream.send.finish().ok();
        stream
    }

    pub(crate) async fn accept(&self) -> Stream {
        self.quic.accept_bi().await.unwrap().into()
    }

    /// Reads the next request to its end, and answers it with `bytes`.
    pub(crate) async fn respond(&self, bytes: &[u8]) {
        let mut stream = self.accept().await;
        stream.recv.read_to_end(1 << 20).await.unwrap();
        stream.write(bytes).await;
        stream.send.finish().ok();
    }

    /// The peer's next unidirectional stream, and its type.
    pub(crate) async fn accept_uni(&mut self) -> (u64, &mut RecvStream) {
        self.received.push(self.quic.accept_uni().await.unwrap());
        let stream = self.received.last_mut().unwrap();
        (read_varint(stream).await.unwrap(), stream)
    }

    pub(crate) async fn close_code(&self) -> Code {
        match self.quic.closed().await {
            ConnectionError::ApplicationClosed(close) => close.error_code.into(),
            other => panic!("closed by {other}"),
        }
    }
}

pub(crate) struct Stream {
    pub(crate) send: SendStream,
    pub(crate) recv: RecvStream,
}

impl From<(SendStream, RecvStream)> for Stream {
    fn from((send, recv): (SendStream, RecvStream)) -> Self {
        Self { send, recv }
    }
}

impl Stream {
    pub(crate) fn id(&self) -> u64 {
        self.send.id().into()
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) {
        self.send.write_all(bytes).await.unwrap();
    }

    pub(crate) async fn status(&mut self) -> u16 {
        let (kind, section) = read_frame(&mut self.recv).await.unwrap();
        assert_eq!(kind, HEADERS);
        match section[..] {
            [0, 0, 0xd9, ..] => 200,
            [0, 0, 0xff, 0, ..] => 100,
            [0, 0, 0xff, 7, ..] => 425,
            [0, 0, 0x5f, 9, 3, b'4', b'3', b'1', ..] => 431,
            _ => panic!("unexpected response {section:x?}"),
        }
    }

    /// The content of a 200 response.
    pub(crate) async fn content(&mut self) -> Vec<u8> {
        assert_eq!(self.status().await, 200);
        let mut content = Vec::new();
        loop {
            match read_frame(&mut self.recv).await {
                Ok((DATA, data)) => content.extend(data),
                Err(ReadError::FinishedEarly) => return content,
                other => panic!("{other:?}"),
            }
        }
    }

    pub(crate) async fn reset_code(&mut self) -> Code {
        match self.recv.read_to_end(1 << 20).await {
            Err(ReadError::Reset(code)) => code.into(),
            other => panic!("not reset: {other:?}"),
        }
    }

    pub(crate) async fn stop_code(&mut self) -> Code {
        self.send.stopped().await.unwrap().unwrap().into()
    }
}

pub(crate) async fn read_frame(stream: &mut RecvStream) -> Result<(u64, Vec<u8>), ReadError> {
    let kind = read_varint(stream).await?;
    let mut payload = vec![0; read_varint(stream).await? as usize];
    stream.read_exact(&mut payload).await?;
    Ok((kind, payload))
}

async fn read_varint(stream: &mut RecvStream) -> Result<u64, ReadError> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes[..1]).await?;
    let len = 1 << (bytes[0] >> 6);
    stream.read_exact(&mut bytes[1..len]).await?;
    Ok(varints(&bytes[..len])[0])
}

pub(crate) fn varints(mut bytes: &[u8]) -> Vec<u64> {
    let next = || {
        let len = 1 << (bytes.first()? >> 6);
        Some(bytes.get_uint(len) & ((1 << (8 * len - 2)) - 1))
    };
    std::iter::from_fn(next).collect()
}
