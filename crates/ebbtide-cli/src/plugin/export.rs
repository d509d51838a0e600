//! Turns a plugin's messages into JSON lines, for files and UDP collectors.

use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::sync::Once;

use ebbtide_plugin::Plugin;
use ebbtide_plugin::shipped::monitor::Report;
use serde::Serialize;

use crate::console;
use crate::error::{Error, Result};

pub(super) struct Export {
    name: String,
    is_monitor: bool,
    files: Vec<File>,
    collectors: Vec<(UdpSocket, SocketAddr)>,
    warning: Once,
}

#[derive(Serialize)]
struct Line<'a> {
    plugin: &'a str,
    /// Tells the connections of one process apart.
    connection: u64,
    #[serde(flatten)]
    report: Option<Report>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
}

impl Export {
    pub(super) fn new(plugin: &Plugin) -> Self {
        Self {
            name: plugin.name().into(),
            is_monitor: plugin.manifest().name == "monitor",
            files: Vec::new(),
            collectors: Vec::new(),
            warning: Once::new(),
        }
    }

    pub(super) fn add_file(&mut self, path: &Path) -> Result<()> {
        let file = File::options().append(true).create(true).open(path);
        self.files
            .push(file.map_err(|error| Error::file("open", path, &error))?);
        Ok(())
    }

    pub(super) fn add_collector(&mut self, address: &str) -> Result<()> {
        let found = address
            .to_socket_addrs()
            .ok()
            .and_then(|mut all| all.next());
        let to = found.ok_or_else(|| {
            Error::usage(format!("udp={address} names no collector; write HOST:PORT"))
        })?;
        let socket = match to {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        };
        let socket = socket.and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        let socket = socket.map_err(|error| Error::io("cannot open a UDP socket", &error))?;
        self.collectors.push((socket, to));
        Ok(())
    }

    /// With nowhere else to go, a report goes to stderr, and any other message only under `-v`.
    pub(super) fn send(&self, connection: u64, message: &[u8]) {
        let has_outlet = !self.files.is_empty() || !self.collectors.is_empty();
        if !has_outlet && !self.is_monitor && !console::is_verbose() {
            return;
        }
        let report = Report::parse(message).filter(|_| self.is_monitor);
        let line = Line {
            plugin: &self.name,
            connection,
            message: report.is_none().then(|| hex::encode(message)),
            report,
        };
        let line = serde_json::to_string(&line).expect("its keys are strings");
        if !has_outlet {
            console::answer(line);
        } else if let Err(error) = self.write(&(line + "\n")) {
            // Metrics are not worth a connection, nor a warning for each line.
            self.warning.call_once(|| {
                console::warn(format_args!("lost a line from {}: {error}", self.name));
            });
        }
    }

    /// One outlet's failure does not keep the line from the others.
    fn write(&self, line: &str) -> io::Result<()> {
        let bytes = line.as_bytes();
        let written = self.files.iter().map(|mut file| file.write_all(bytes));
        let collectors = self.collectors.iter();
        let sent = collectors.map(|(socket, to)| socket.send_to(bytes, to).map(drop));
        let outcomes: Vec<_> = written.chain(sent).collect();
        outcomes.into_iter().collect()
    }
}
