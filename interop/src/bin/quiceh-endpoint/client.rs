use std::collections::HashMap;
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ebbtide_interop::{ClientOptions, Options, Plan, SERVER_NAME, request};
use quiceh::{Connection, h3};

use crate::{config, deliver, log_keys, next_event, random_id, read_stream, receive, transmit};

const H3_NO_ERROR: u64 = 0x100;
/// Flow and congestion credit that any one request fits in.
const REQUEST_ROOM: usize = 512;

pub fn run(options: &Options, client: &ClientOptions) -> Result<()> {
    match client.plan {
        Plan::Together => {
            download(options, client, &client.names, None)?;
        }
        Plan::Separate => thread::scope(|scope| {
            let start = |name| scope.spawn(move || download(options, client, name, None));
            let threads: Vec<_> = client.names.chunks(1).map(start).collect();
            for thread in threads {
                thread.join().map_err(|_| anyhow!("quiceh panicked"))??;
            }
            anyhow::Ok(())
        })?,
        Plan::Resume => {
            let (first, rest) = client.names.split_at(1);
            let ticket = download(options, client, first, None)?.context("no session ticket")?;
            download(options, client, rest, Some(&ticket))?;
        }
        Plan::WarmUp | Plan::KeyUpdate | Plan::Migrate | Plan::Abandon => bail!("unsupported plan"),
    }
    Ok(())
}

/// Downloads the files on one connection, and returns its session ticket.
fn download(
    options: &Options,
    client: &ClientOptions,
    names: &[String],
    ticket: Option<&[u8]>,
) -> Result<Option<Vec<u8>>> {
    let mut config = config(options)?;
    config.load_verify_locations_from_file(&client.ca.to_string_lossy())?;
    config.verify_peer(true);
    let socket = client.socket()?;
    let (local, id) = (socket.local_addr()?, random_id());
    let mut connection = quiceh::connect(Some(SERVER_NAME), &id, local, client.connect, &config)?;
    log_keys(&mut connection)?;
    if let Some(ticket) = ticket {
        connection.set_session(ticket)?;
    }
    transmit(&mut connection, &socket)?;

    let mut downloads = Downloads {
        client,
        waiting: names,
        running: HashMap::new(),
        last_stream: 0,
    };
    let mut http3 = None;
    loop {
        if connection.is_established() || connection.is_in_early_data() {
            if options.http3 && http3.is_none() {
                let config = h3::Config::new()?;
                http3 = Some(h3::Connection::with_transport(&mut connection, &config)?);
            }
            match &mut http3 {
                Some(http3) => downloads.advance_http3(&mut connection, http3)?,
                None => downloads.advance_streams(&mut connection)?,
            }
        }
        let needs_ticket = client.plan == Plan::Resume && connection.session().is_none();
        if downloads.waiting.is_empty() && downloads.running.is_empty() && !needs_ticket {
            connection.close(true, if options.http3 { H3_NO_ERROR } else { 0 }, b"")?;
            transmit(&mut connection, &socket)?;
            return Ok(connection.session().map(<[u8]>::to_vec));
        }
        transmit(&mut connection, &socket)?;
        if let Some((mut datagram, info)) = receive(&socket, connection.timeout())? {
            deliver(&mut connection, &mut datagram, info);
        }
        connection.on_timeout();
        ensure!(
            !connection.is_closed(),
            "closed early: by the peer {:?}, by us {:?}",
            connection.peer_error(),
            connection.local_error()
        );
    }
}

struct Downloads<'a> {
    client: &'a ClientOptions,
    waiting: &'a [String],
    running: HashMap<u64, (&'a str, Vec<u8>)>,
    last_stream: u64,
}

impl Downloads<'_> {
    fn advance_streams(&mut self, connection: &mut Connection) -> Result<()> {
        for stream in connection.readable() {
            if read_stream(connection, stream, self.contents(stream)?)? {
                self.finish(stream)?;
            }
        }
        while let [name, rest @ ..] = self.waiting {
            // VReverso has no stream 0. An empty write opens a stream without sending on it.
            let stream = self.last_stream + 4;
            match connection.stream_send(stream, b"", false) {
                Err(quiceh::Error::StreamLimit | quiceh::Error::Done) => break,
                other => other?,
            };
            if connection.stream_capacity(stream)? < REQUEST_ROOM {
                break;
            }
            connection.stream_send(stream, &request(name), true)?;
            self.running.insert(stream, (name, Vec::new()));
            (self.waiting, self.last_stream) = (rest, stream);
        }
        Ok(())
    }

    fn advance_http3(
        &mut self,
        connection: &mut Connection,
        http3: &mut h3::Connection,
    ) -> Result<()> {
        while let Some((stream, event)) = next_event(http3, connection)? {
            match event {
                h3::Event::Data => {
                    while let Ok((data, _)) = http3.body_peek(connection, stream) {
                        let length = data.len();
                        self.contents(stream)?.extend_from_slice(data);
                        http3.body_consumed(connection, stream, length)?;
                    }
                }
                h3::Event::Finished => self.finish(stream)?,
                h3::Event::Reset(code) => bail!("stream {stream} was reset with {code}"),
                _ => {}
            }
        }
        while let [name, rest @ ..] = self.waiting {
            let head = [
                h3::Header::new(b":method", b"GET"),
                h3::Header::new(b":scheme", b"https"),
                h3::Header::new(b":authority", SERVER_NAME.as_bytes()),
                h3::Header::new(b":path", format!("/{name}").as_bytes()),
            ];
            let stream = match http3.send_request(connection, &head, true) {
                Err(h3::Error::StreamBlocked) => break,
                Err(h3::Error::TransportError(quiceh::Error::StreamLimit)) => break,
                other => other?,
            };
            self.running.insert(stream, (name, Vec::new()));
            self.waiting = rest;
        }
        Ok(())
    }

    fn contents(&mut self, stream: u64) -> Result<&mut Vec<u8>> {
        let download = self.running.get_mut(&stream);
        Ok(&mut download.context("data on a stream with no request")?.1)
    }

    fn finish(&mut self, stream: u64) -> Result<()> {
        let download = self.running.remove(&stream);
        let (name, contents) = download.context("the end of a stream with no request")?;
        self.client.save(name, &contents)
    }
}
