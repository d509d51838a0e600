use std::collections::{BTreeMap, HashMap};
use std::net::UdpSocket;

use anyhow::{Context, Result};
use ebbtide_interop::{Options, ServerOptions};
use quiceh::h3::NameValue;
use quiceh::{Config, Connection, ConnectionId, Header, RecvInfo, h3};

use crate::{
    ID_LENGTH, MAX_DATAGRAM, config, deliver, log_keys, next_event, random_id, read_stream,
    receive, transmit,
};

pub fn run(options: &Options, server: &ServerOptions) -> Result<()> {
    let mut config = config(options)?;
    config.load_cert_chain_from_pem_file(&server.cert.to_string_lossy())?;
    config.load_priv_key_from_pem_file(&server.key.to_string_lossy())?;
    let mut listener = Listener {
        server,
        config,
        socket: UdpSocket::bind(server.listen)?,
        clients: Vec::new(),
    };
    loop {
        let timeouts = listener.clients.iter().map(|c| c.connection.timeout());
        if let Some((mut datagram, info)) = receive(&listener.socket, timeouts.flatten().min())? {
            listener.route(&mut datagram, info)?;
        }
        for client in &mut listener.clients {
            client.connection.on_timeout();
            if let Err(error) = client.advance(options, server) {
                eprintln!("{error:#}");
            }
            transmit(&mut client.connection, &listener.socket)?;
        }
        listener.clients.retain(|c| !c.connection.is_closed());
    }
}

struct Listener<'a> {
    server: &'a ServerOptions,
    config: Config,
    socket: UdpSocket,
    clients: Vec<Client>,
}

impl Listener<'_> {
    fn route(&mut self, datagram: &mut [u8], info: RecvInfo) -> Result<()> {
        let Ok(header) = Header::from_slice(datagram, ID_LENGTH) else {
            return Ok(());
        };
        let known = self.clients.iter_mut().find(|client| {
            client.first_id == header.dcid || client.connection.source_id() == header.dcid
        });
        if let Some(client) = known {
            deliver(&mut client.connection, datagram, info);
            return Ok(());
        }
        let version = quiceh::PROTOCOL_VERSION_VREVERSO;
        if header.ty != quiceh::Type::Initial || header.version != version {
            return Ok(());
        }

        // The token is just the original connection ID: no address is forged here.
        let token = header.token.as_deref().unwrap_or_default();
        let (id, original_id) = match (self.server.retry, token) {
            (false, _) => (random_id(), None),
            (true, []) => {
                let (client, original, new) = (&header.scid, &header.dcid, &random_id());
                let mut retry = [0; MAX_DATAGRAM];
                let length = quiceh::retry(client, original, new, original, version, &mut retry)?;
                self.socket.send_to(&retry[..length], info.from)?;
                return Ok(());
            }
            (true, _) => (header.dcid.clone(), Some(ConnectionId::from_ref(token))),
        };
        let mut connection =
            quiceh::accept(&id, original_id.as_ref(), info.to, info.from, &self.config)?;
        log_keys(&mut connection)?;
        deliver(&mut connection, datagram, info);
        self.clients.push(Client {
            connection,
            first_id: header.dcid.clone(),
            http3: None,
            requests: HashMap::new(),
            responses: BTreeMap::new(),
        });
        Ok(())
    }
}

struct Client {
    connection: Connection,
    first_id: ConnectionId<'static>,
    http3: Option<h3::Connection>,
    requests: HashMap<u64, Vec<u8>>,
    responses: BTreeMap<u64, Response>,
}

#[derive(Default)]
struct Response {
    body: Vec<u8>,
    head_sent: bool,
    body_sent: usize,
}

impl Client {
    fn advance(&mut self, options: &Options, server: &ServerOptions) -> Result<()> {
        let connection = &mut self.connection;
        if !connection.is_established() && !connection.is_in_early_data() {
            return Ok(());
        }
        if options.http3 && self.http3.is_none() {
            let config = h3::Config::new()?;
            self.http3 = Some(h3::Connection::with_transport(connection, &config)?);
        }
        for (stream, body) in self.read_requests(server)? {
            let response = Response {
                body,
                ..Response::default()
            };
            self.responses.insert(stream, response);
        }
        for (&stream, response) in &mut self.responses {
            response.write(&mut self.connection, self.http3.as_mut(), stream)?;
        }
        self.responses.retain(|_, r| r.body_sent < r.body.len());
        Ok(())
    }

    /// The streams whose requests have arrived, each with the file to send.
    fn read_requests(&mut self, server: &ServerOptions) -> Result<Vec<(u64, Vec<u8>)>> {
        let mut files = Vec::new();
        if let Some(http3) = &mut self.http3 {
            while let Some((stream, event)) = next_event(http3, &mut self.connection)? {
                if let h3::Event::Headers { list, .. } = event {
                    let path = list.iter().find(|field| field.name() == b":path");
                    let path = str::from_utf8(path.context("no :path")?.value())?;
                    files.push((stream, server.file(path)?));
                }
            }
            return Ok(files);
        }
        for stream in self.connection.readable() {
            let request = self.requests.entry(stream).or_default();
            if read_stream(&mut self.connection, stream, request)? {
                files.push((stream, server.answer(request)?));
            }
        }
        Ok(files)
    }
}

impl Response {
    /// Sends as much as flow and congestion control allow.
    fn write(
        &mut self,
        connection: &mut Connection,
        http3: Option<&mut h3::Connection>,
        stream: u64,
    ) -> Result<()> {
        let rest = &self.body[self.body_sent..];
        let written = match http3 {
            None => connection
                .stream_send(stream, rest, true)
                .map_err(h3::Error::from),
            Some(http3) if self.head_sent => http3.send_body(connection, stream, rest, true),
            Some(http3) => {
                let head = [h3::Header::new(b":status", b"200")];
                http3
                    .send_response(connection, stream, &head, false)
                    .and_then(|()| {
                        self.head_sent = true;
                        http3.send_body(connection, stream, rest, true)
                    })
            }
        };
        self.body_sent += match written {
            Err(h3::Error::Done | h3::Error::StreamBlocked) => 0,
            other => other?,
        };
        Ok(())
    }
}
