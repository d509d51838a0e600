//! One `-L` or `-U`.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;

use crate::error::{Error, Kind};
use crate::tunnel::Target;

#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub(super) local: SocketAddr,
    pub(super) target: Target,
}

impl Rule {
    pub(super) fn cannot_listen(&self, protocol: &str, error: &io::Error) -> Error {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "stop what uses that port, or pick another",
            io::ErrorKind::PermissionDenied => "pick a port above 1023",
            _ => "use an address of this machine",
        };
        let message = format!(
            "cannot listen on {protocol} {}: {error}; {remedy}",
            self.local
        );
        Error::new(Kind::Listen, message)
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected [ADDR:]PORT:HOST:PORT, such as 8080:localhost:80, with IPv6 \
                            addresses in brackets";
        let (rest, _) = text.rsplit_once(':').ok_or(FORM)?;
        let host = if rest.ends_with(']') { ":[" } else { ":" };
        let (local, target) = text.split_at(rest.rfind(host).ok_or(FORM)?);
        let local = match local.rsplit_once(':') {
            None => format!("{}:{local}", Ipv4Addr::LOCALHOST),
            Some(("localhost", port)) => format!("{}:{port}", Ipv4Addr::LOCALHOST),
            Some(("*", port)) => format!("{}:{port}", Ipv4Addr::UNSPECIFIED),
            Some(_) => local.to_owned(),
        };
        Ok(Self {
            local: local.parse().map_err(|_| FORM)?,
            target: target[1..].parse().map_err(|_| FORM)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_binds_loopback_unless_it_names_an_address() {
        for (text, local, target) in [
            ("8080:web:80", "127.0.0.1:8080", "web:80"),
            ("localhost:0:[::1]:22", "127.0.0.1:0", "[::1]:22"),
            ("*:53:192.0.2.1:53", "0.0.0.0:53", "192.0.2.1:53"),
            ("[::]:1:[2001:db8::1]:2", "[::]:1", "[2001:db8::1]:2"),
            ("[::1]:1:db:2", "[::1]:1", "db:2"),
        ] {
            let rule: Rule = text.parse().unwrap();
            assert_eq!(rule.local.to_string(), local);
            assert_eq!(rule.target.to_string(), target);
        }
    }

    #[test]
    fn malformed_rules_are_refused() {
        for text in [
            "",
            "80",
            "web:80",
            ":80:web:80",
            "1:web:",
            "65536:web:80",
            "1:::1:22",
            "web:1:db:2",
        ] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
