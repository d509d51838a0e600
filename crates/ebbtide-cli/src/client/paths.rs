//! `--path`: which ways lead to the server, and keeping them in use.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

use ebbtide::scheduler::Policy;
use ebbtide::{
    Connection, PathClosure, PathError, PathEvent, PathHealth, PathId, PathOptions, PathStats,
};
use tokio::net::{TcpSocket, TcpStream};

use super::Origin;
use crate::error::{Error, Result};
use crate::{console, limits};

/// One `--path`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PathSpec {
    local: Local,
    remote: Option<SocketAddr>,
    backup: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Local {
    Interface(String),
    Address(IpAddr),
}

impl FromStr for PathSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, backup) = match text.strip_suffix(",backup") {
            Some(rest) => (rest, true),
            None => (text, false),
        };
        let (local, remote) = match text.split_once(',') {
            Some((local, remote)) => (local, Some(parse_remote(remote)?)),
            None => (text, None),
        };
        let local = parse_local(local)?;
        if let (Local::Address(local), Some(remote)) = (&local, remote)
            && local.is_ipv4() != remote.ip().to_canonical().is_ipv4()
        {
            return Err("a path cannot join an IPv4 address to an IPv6 one");
        }
        Ok(Self {
            local,
            remote,
            backup,
        })
    }
}

fn parse_local(text: &str) -> Result<Local, &'static str> {
    let bare = text.strip_prefix('[').and_then(|ip| ip.strip_suffix(']'));
    if let Ok(ip) = bare.unwrap_or(text).parse::<IpAddr>() {
        return Ok(Local::Address(ip.to_canonical()));
    }
    let is_mistyped_address = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    if is_mistyped_address || text.contains([':', '/', '[', ' ']) {
        return Err("expected an interface, such as wlan0, or a local IP address without a port");
    }
    Ok(Local::Interface(text.into()))
}

fn parse_remote(text: &str) -> Result<SocketAddr, &'static str> {
    let remote = text.parse::<SocketAddr>().ok();
    remote
        .filter(|remote| remote.port() != 0 && !remote.ip().is_unspecified())
        .ok_or("after a comma, expected the server's IP address and port, or `backup` at the end")
}

impl fmt::Display for PathSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.local {
            Local::Interface(name) => f.write_str(name)?,
            Local::Address(ip) => ip.fmt(f)?,
        }
        self.remote.map_or(Ok(()), |remote| write!(f, ",{remote}"))
    }
}

impl PathSpec {
    pub(super) fn remote(&self) -> Option<SocketAddr> {
        self.remote
    }

    pub(crate) fn interface(&self) -> Option<String> {
        match &self.local {
            Local::Interface(name) => Some(name.clone()),
            // Without policy routing, an address alone would leave by the first default route.
            Local::Address(ip) if cfg!(target_os = "linux") => if_addrs::get_if_addrs()
                .ok()?
                .into_iter()
                .find(|interface| interface.ip() == *ip && interface.name != "lo")
                // An alias, such as `eth0:1`, is no device.
                .and_then(|interface| Some(interface.name.split(':').next()?.into())),
            Local::Address(_) => None,
        }
    }

    fn options(&self) -> PathOptions {
        let mut options = PathOptions::new();
        if let Some(interface) = self.interface() {
            options = options.interface(interface);
        }
        if let Local::Address(ip) = self.local {
            options = options.local((ip, 0).into());
        }
        if let Some(remote) = self.remote {
            options = options.remote(remote);
        }
        if self.backup {
            options = options.backup();
        }
        options
    }
}

/// One way to begin a connection.
#[derive(Clone, Copy)]
pub(super) struct Way<'a> {
    /// Absent if the user named no path.
    spec: Option<&'a PathSpec>,
    pub(super) remote: SocketAddr,
}

impl Way<'_> {
    /// A path that the user named always has a port of its own.
    pub(super) fn options(self, own_port: bool) -> PathOptions {
        match (self.spec, self.remote) {
            (Some(spec), _) => spec.options(),
            (None, _) if !own_port => PathOptions::new(),
            (None, SocketAddr::V4(_)) => PathOptions::new().local(([0; 4], 0).into()),
            (None, SocketAddr::V6(_)) => PathOptions::new().local(([0; 16], 0).into()),
        }
    }

    pub(super) async fn connect_tcp(self) -> io::Result<TcpStream> {
        let Some(spec) = self.spec else {
            return TcpStream::connect(self.remote).await;
        };
        let source = spec.options().source_for(self.remote)?;
        let socket = match source {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        #[cfg(target_os = "linux")]
        if let Some(interface) = spec.interface() {
            socket.bind_device(Some(interface.as_bytes()))?;
        }
        socket.bind((source, 0).into())?;
        socket.connect(self.remote).await
    }
}

/// The paths that the user named, with the backups last.
#[derive(Clone)]
pub(super) struct Paths(Vec<PathSpec>);

impl Paths {
    pub(super) fn new(specs: &[PathSpec], scheduler: Policy) -> Result<Self> {
        if specs.len() > limits::PATHS {
            return Err(Error::usage(format!(
                "a server takes {} paths at most; leave out some --path",
                limits::PATHS
            )));
        }
        let mut specs = specs.to_vec();
        specs.sort_by_key(|spec| spec.backup);
        // The server's scheduler decides on downloads, but this choice it can be told.
        if scheduler == Policy::Backup {
            specs.iter_mut().skip(1).for_each(|spec| spec.backup = true);
        }
        Ok(Self(specs))
    }

    /// The ways to the server's `addresses` that are open now, best first. Any of them may carry
    /// the handshake, since the first interface can be the dead one.
    pub(super) fn ways(&self, addresses: &[SocketAddr]) -> io::Result<Vec<Way<'_>>> {
        if self.0.is_empty() {
            let way = |&remote| Way { spec: None, remote };
            return Ok(addresses.iter().map(way).collect());
        }
        let (mut ways, mut obstacles) = (Vec::new(), Vec::new());
        for spec in &self.0 {
            match open_ways(spec, addresses) {
                Ok(open) => ways.extend(open),
                Err(error) => obstacles.push(format!("{spec}: {error}")),
            }
        }
        match ways.is_empty() {
            true => Err(io::Error::other(format!(
                "no --path is usable ({})",
                obstacles.join(", ")
            ))),
            false => Ok(ways),
        }
    }

    /// Puts the other paths to use on a connection that began on `first`. With none named, those
    /// are the addresses that the server announces.
    pub(super) fn spread(
        &self,
        connection: &Connection,
        first: Way<'_>,
        server: &Origin,
        addresses: &[SocketAddr],
    ) {
        if self.0.len() > 1 && !connection.is_multipath() {
            let path = first.spec.map(ToString::to_string).unwrap_or_default();
            console::note(format_args!(
                "{server} does not speak multipath; using only the path {path}"
            ));
        }
        for spec in &self.0 {
            let is_first = first.spec.is_some_and(|first| std::ptr::eq(first, spec));
            if !is_first && !connection.is_multipath() {
                continue;
            }
            if let Err(error) = open_ways(spec, addresses) {
                console::warn(format_args!(
                    "cannot use the path {spec} yet: {error}; it joins when it can"
                ));
            }
            let mut options = spec.options();
            // The first path's own remote address is no default for the others.
            if !addresses.contains(&first.remote) {
                options = addresses
                    .iter()
                    .copied()
                    .fold(options, PathOptions::prefer_remote);
            }
            let keeping = connection.keep_path(options, is_first.then_some(PathId::INITIAL));
            let spec = spec.clone();
            tokio::spawn(async move {
                match keeping.await {
                    PathError::ConnectionLost(_) => {}
                    error => console::warn(format_args!("gave up the path {spec}: {error}")),
                }
            });
        }
        if connection.is_multipath() {
            tokio::spawn(watch(connection.clone(), !self.0.is_empty()));
        }
    }
}

/// The ways of one path, or why it has none.
fn open_ways<'a>(spec: &'a PathSpec, addresses: &[SocketAddr]) -> io::Result<Vec<Way<'a>>> {
    let remotes = match &spec.remote {
        Some(remote) => std::slice::from_ref(remote),
        None => addresses,
    };
    let (options, mut ways, mut obstacle) = (spec.options(), Vec::new(), None);
    for &remote in remotes {
        match options.source_for(remote) {
            Ok(_) => ways.push(Way {
                spec: Some(spec),
                remote,
            }),
            Err(error) => obstacle = Some(error),
        }
    }
    obstacle.filter(|_| ways.is_empty()).map_or(Ok(ways), Err)
}

/// Says what becomes of the paths. Unless the user `named` some, it follows announcements too.
async fn watch(connection: Connection, named: bool) {
    let mut events = connection.path_events();
    let mut tried = HashSet::from([connection.remote_address()]);
    let mut unanswered = HashSet::new();
    loop {
        // Each is tried once, and only so many, since a server could name anyone's address.
        for remote in connection.announced_addresses() {
            if !named && tried.len() < limits::PATHS && tried.insert(remote) {
                tokio::spawn(open_announced(connection.clone(), remote));
            }
        }
        let (id, closure) = match events.next().await {
            None => return,
            Some(PathEvent::Opened(id) | PathEvent::Changed(id)) => (id, None),
            Some(PathEvent::Closed(id, closure)) => (id, Some(closure)),
            Some(_) => continue,
        };
        let stats = connection.stats();
        let mut all = stats.paths.iter().chain(&stats.closed_paths);
        let Some(path) = all.find(|path| path.id == id) else {
            continue;
        };
        let (local, remote) = (local_address(path), path.remote);
        if named && closure == Some(PathClosure::Unreachable) && unanswered.insert(local.ip()) {
            console::warn(format_args!(
                "no answer on the path from {} to {remote}; still trying",
                local.ip()
            ));
        }
        let news = match (closure, path.health) {
            (Some(closure), _) => closure.to_string(),
            (None, PathHealth::Failing) => "silent".into(),
            (None, _) => "working".into(),
        };
        console::detail(format_args!("path {id} from {local} to {remote}: {news}"));
    }
}

async fn open_announced(connection: Connection, remote: SocketAddr) {
    let options = PathOptions::new().remote(remote);
    let opened = match options.source_for(remote) {
        Ok(_) => connection.open_path(&options).await.map(drop),
        Err(error) => Err(PathError::Socket(error.into())),
    };
    if let Err(error) = opened {
        console::detail(format_args!("no path to the announced {remote}: {error}"));
    }
}

/// A wildcard socket leaves its address to the routing table, so that is asked.
pub(super) fn local_address(path: &PathStats) -> SocketAddr {
    let mut local = path.local;
    if local.ip().is_unspecified()
        && let Ok(ip) = PathOptions::new().source_for(path.remote)
    {
        local.set_ip(ip);
    }
    local
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_path_parses() {
        let address = |text: &str| Local::Address(text.parse().unwrap());
        let wlan = || Local::Interface("wlan0.7".into());
        for (text, local, remote, backup) in [
            ("wlan0.7", wlan(), None, false),
            ("wlan0.7,backup", wlan(), None, true),
            ("wlan0.7,[::1]:7", wlan(), Some("[::1]:7"), false),
            ("::1", address("::1"), None, false),
            (
                "[::1],[::1]:7,backup",
                address("::1"),
                Some("[::1]:7"),
                true,
            ),
            ("::ffff:127.0.0.1", address("127.0.0.1"), None, false),
        ] {
            let remote = remote.map(|remote| remote.parse().unwrap());
            let expected = PathSpec {
                local,
                remote,
                backup,
            };
            assert_eq!(text.parse(), Ok(expected));
        }
    }

    #[test]
    fn malformed_paths_are_refused() {
        for text in [
            "",
            ",backup",
            "127.0.0.1:7",
            "127.0.0.256",
            "lo,",
            "lo,127.0.0.1",
            "lo,127.0.0.1:0",
            "lo,0.0.0.0:7",
            "lo,backup,127.0.0.1:7",
            "127.0.0.1,[::1]:7",
        ] {
            assert!(text.parse::<PathSpec>().is_err(), "{text}");
        }
    }
}
