//! rustls over a blocking TCP socket, which keeps loopback's 64 KiB segments.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Result, ensure};
use rustls::{ClientConnection, Connection, ServerConnection};

use super::{ANY_PORT, Job, Report, Stopwatch};
use crate::payload::Payload;
use crate::process::tell_parent;
use crate::stack::SERVER_NAME;

/// By itself, rustls reads one record a system call.
const READ_BUFFER: usize = 256 << 10;
/// Its records just fit one segment, which measures best among sizes from 16 to 256 KiB.
const WRITE_SIZE: usize = 65_300;

pub(super) fn run(job: &Job) -> Result<Report> {
    let (mut socket, mut tls): (_, Connection) = match job.server {
        Some(server) => {
            let tls = ClientConnection::new(job.setup.client_tls()?, SERVER_NAME.try_into()?)?;
            (TcpStream::connect(server)?, tls.into())
        }
        None => {
            let tls = ServerConnection::new(job.setup.server_tls()?)?;
            let listener = TcpListener::bind(ANY_PORT)?;
            tell_parent(&listener.local_addr()?)?;
            (listener.accept()?.0, tls.into())
        }
    };
    socket.set_nodelay(true)?;
    tls.complete_io(&mut socket)?;
    tls.set_buffer_limit(None);

    let (sends, bytes) = job.bulk()?;
    let mut payload = Payload::new(bytes);
    let stopwatch = Stopwatch::start();
    if sends {
        while let Some(chunk) = payload.take_chunk(WRITE_SIZE) {
            tls.writer().write_all(&chunk)?;
            while tls.wants_write() {
                tls.write_tls(&mut socket)?;
            }
        }
        // Closing with the session tickets unread would reset the connection.
        std::io::copy(&mut socket, &mut std::io::sink())?;
        return Ok(stopwatch.report());
    }
    let mut socket = BufReader::with_capacity(READ_BUFFER, socket);
    loop {
        let mut unread = tls.process_new_packets()?.plaintext_bytes_to_read();
        let mut reader = tls.reader();
        while unread > 0 {
            let data = reader.fill_buf()?;
            payload.check(data)?;
            let len = data.len();
            reader.consume(len);
            unread -= len;
        }
        if payload.remaining() == 0 {
            return Ok(stopwatch.report());
        }
        ensure!(tls.read_tls(&mut socket)? > 0, "the stream ended early");
    }
}
