//! HTTP/1.1 by hand: a client that sends any bytes, and a server that answers with any.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::{Home, Server};

/// A request or a response.
#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) head: String,
    pub(crate) body: Vec<u8>,
}

impl Message {
    fn read_head(stream: &mut impl BufRead) -> Option<Self> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            stream
                .read_line(&mut head)
                .ok()
                .filter(|length| *length > 0)?;
        }
        Some(Self {
            head,
            body: Vec::new(),
        })
    }

    /// A request's target.
    pub(crate) fn target(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    pub(crate) fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub(crate) fn field(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(": "));
        fields
            .find(|(own, _)| own.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

pub(crate) struct Client {
    address: SocketAddr,
    config: Arc<ClientConfig>,
    /// Added to every request.
    fields: String,
}

impl Client {
    /// Trusts the identity that the server keeps for itself.
    pub(crate) fn new(home: &Home, server: &Server) -> Self {
        Self::trusting(home, "home/data/ebbtide/identity.pem", server)
    }

    pub(crate) fn trusting(home: &Home, certificate: &str, server: &Server) -> Self {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_file(home.path(certificate)).unwrap())
            .unwrap();
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self {
            address: server.address,
            config: config.into(),
            fields: String::new(),
        }
    }

    /// Reaches the same server at another address.
    pub(crate) fn through(self, address: SocketAddr) -> Self {
        Self { address, ..self }
    }

    /// The TLS settings, for a connection of the caller's own.
    pub(crate) fn config(&self) -> ClientConfig {
        ClientConfig::clone(&self.config)
    }

    pub(crate) fn with_token(self, home: &Home, file: &str) -> Self {
        Self {
            fields: format!("Authorization: Bearer {}\r\n", home.text(file).trim()),
            ..self
        }
    }

    pub(crate) fn get(&self, target: &str, fields: &[&str]) -> Message {
        self.send(&format!("GET {target}"), fields, b"").unwrap()
    }

    pub(crate) fn put(&self, target: &str, fields: &[&str], body: &[u8]) -> Message {
        let length = format!("Content-Length: {}", body.len());
        self.send(
            &format!("PUT {target}"),
            &[fields, &[&length]].concat(),
            body,
        )
        .unwrap()
    }

    /// `None` if no response came.
    pub(crate) fn send(&self, request: &str, fields: &[&str], body: &[u8]) -> Option<Message> {
        let mut stream = BufReader::new(self.begin(request, fields, body)?);
        let mut response = Message::read_head(&mut stream)?;
        // What arrived before a reset still counts.
        let _ = stream.read_to_end(&mut response.body);
        Some(response)
    }

    pub(crate) fn begin(
        &self,
        request: &str,
        fields: &[&str],
        body: &[u8],
    ) -> Option<impl Read + use<>> {
        let tls =
            ClientConnection::new(self.config.clone(), "localhost".try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(tls, TcpStream::connect(self.address).ok()?);
        let fields: String = fields.iter().map(|field| format!("{field}\r\n")).collect();
        let head = format!(
            "{request} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{}{fields}\r\n",
            self.fields
        );
        stream.write_all(&[head.as_bytes(), body].concat()).ok()?;
        Some(stream)
    }
}

/// A server with neither HTTP/3 nor HTTP/2, which closes the connection after each response.
pub(crate) struct Mock {
    pub(crate) address: SocketAddr,
    requests: Arc<Mutex<Vec<Message>>>,
}

impl Mock {
    pub(crate) fn new(
        home: &Home,
        answer: impl FnMut(&Message) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let answer = Mutex::new(answer);
        Self::concurrent(home, move |request| answer.lock().unwrap()(request))
    }

    /// One that may be working on several answers at once.
    pub(crate) fn concurrent(
        home: &Home,
        answer: impl Fn(&Message) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        if home.size("mock.pem") == 0 {
            home.ok("cert --cert mock.pem --key mock.pem");
        }
        let pem = home.read("mock.pem");
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(&pem).unwrap()],
                PrivateKeyDer::from_pem_slice(&pem).unwrap(),
            );
        let mut config = config.unwrap();
        config.cert_compressors.clear();
        let (config, listener) = (Arc::new(config), TcpListener::bind("127.0.0.1:0").unwrap());
        let mock = Self {
            address: listener.local_addr().unwrap(),
            requests: Arc::default(),
        };
        let (requests, answer) = (mock.requests.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let mut stream =
                    StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
                let (requests, answer) = (requests.clone(), answer.clone());
                std::thread::spawn(move || {
                    let Some(request) = Message::read_head(&mut BufReader::new(&mut stream)) else {
                        return;
                    };
                    requests.lock().unwrap().push(request.clone());
                    // The client may well have seen enough and gone.
                    let _ = stream.write_all(&answer(&request));
                    stream.conn.send_close_notify();
                    let _ = stream.flush();
                });
            }
        });
        mock
    }

    /// A URL on this server, and the flag by which to trust it.
    pub(crate) fn at(&self, path: &str) -> String {
        format!("https://{}{path} --cacert mock.pem", self.address)
    }

    pub(crate) fn requests(&self) -> Vec<Message> {
        self.requests.lock().unwrap().clone()
    }
}

pub(crate) fn response(status: u16, fields: &[&str], body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    let fields: String = fields.iter().map(|field| format!("{field}\r\n")).collect();
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{fields}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}
