//! URLs as people type them and as servers redirect to them.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::str::FromStr;

use http::Uri;
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use rustls::pki_types::ServerName;

use crate::protocol::{decode_segment, encode_segment, parse_number};

const HTTPS_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    /// In lower case, and without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Origin {
    /// As a request names it: without the default port.
    pub(crate) fn authority(&self) -> String {
        let full = self.to_string();
        full.strip_suffix(":443")
            .map_or(full.clone(), str::to_owned)
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('@') {
            return Err("a URL cannot carry credentials, so use --token-file");
        }
        let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some(parts) => parts,
            None if text.matches(':').count() > 1 => {
                return Err("an IPv6 address takes brackets, as in [::1]:4433");
            }
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let port = match port {
            "" | ":" => Some(HTTPS_PORT),
            _ => port
                .strip_prefix(':')
                .and_then(parse_number)
                .and_then(|port| port.try_into().ok()),
        };
        let port = port
            .filter(|port| *port != 0)
            .ok_or("the port must be from 1 to 65535")?;
        ServerName::try_from(host).map_err(
            |_| "expected a host name in ASCII or an address, as in https://HOST:PORT/PATH",
        )?;
        Ok(Self {
            host: host.to_ascii_lowercase(),
            port,
        })
    }
}

/// An `https` URL.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Url {
    pub(crate) origin: Origin,
    /// Percent-encoded, and starting with a slash.
    path: String,
    /// Empty, or starting with a question mark.
    query: String,
}

impl Url {
    pub(crate) fn to_uri(&self) -> Result<Uri, http::uri::InvalidUri> {
        self.to_string().try_into()
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.path.ends_with('/')
    }

    pub(crate) fn as_folder(&self) -> Self {
        Self {
            path: format!("{}/", self.path.trim_end_matches('/')),
            ..self.clone()
        }
    }

    pub(crate) fn child(&self, name: &OsStr) -> Self {
        let mut child = self.as_folder();
        child.path += &encode_segment(name);
        child
    }

    /// The last segment that is not empty, decoded and not yet checked.
    pub(crate) fn name(&self) -> Option<OsString> {
        self.path
            .rsplit('/')
            .find(|segment| !segment.is_empty())
            .map(decode_segment)
    }

    /// Resolves a `Location` against this URL (RFC 3986, section 5).
    pub(crate) fn join(&self, location: &[u8]) -> Result<Self, &'static str> {
        const MALFORMED: &str = "it is no URL";
        let (base, reference) = (self.to_string(), encode_strays(location));
        let base = UriAbsoluteStr::new(&base).map_err(|_| MALFORMED)?;
        let reference = UriReferenceStr::new(&reference).map_err(|_| MALFORMED)?;
        let resolved = reference.resolve_against(base).to_string();
        if resolved.contains("://") {
            resolved.parse()
        } else {
            Err(MALFORMED)
        }
    }
}

impl Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "https://{}{}{}",
            self.origin.authority(),
            self.path,
            self.query
        )
    }
}

impl FromStr for Url {
    type Err = &'static str;

    /// Takes spaces and non-ASCII in the path as they are, and `https://` for granted.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().split('#').next().unwrap_or_default();
        let rest = match text
            .split_once("://")
            .filter(|(scheme, _)| !scheme.contains('/'))
        {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => rest,
            Some(_) => return Err("only https:// is supported"),
            None => text,
        };
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let target = encode_strays(target.as_bytes())
            .replace('[', "%5B")
            .replace(']', "%5D");
        let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
        let path = if path.is_empty() { "/" } else { path };
        Ok(Self {
            origin: authority.parse()?,
            path: path.into(),
            query: query.into(),
        })
    }
}

/// Percent-encodes what no URL may hold, a percent sign that begins no escape included.
fn encode_strays(text: &[u8]) -> String {
    let mut encoded = String::with_capacity(text.len());
    for (index, byte) in text.iter().enumerate() {
        let is_escape = || {
            text.get(index + 1..index + 3)
                .is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit))
        };
        match byte.is_ascii_graphic()
            && !br#""<>\^`{|}"#.contains(byte)
            && (*byte != b'%' || is_escape())
        {
            true => encoded.push(char::from(*byte)),
            false => encoded.push_str(percent_encoding::percent_encode_byte(*byte)),
        }
    }
    encoded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_urls() {
        for (typed, meant) in [
            ("HTTPS://Example.com:443", "https://example.com/"),
            (
                "localhost:4433/a b/é%20%.txt?x=1#top",
                "https://localhost:4433/a%20b/%C3%A9%20%25.txt?x=1",
            ),
            ("[::1]:4433/a[1]", "https://[::1]:4433/a%5B1%5D"),
            (
                "host/to?next=https://other",
                "https://host/to?next=https://other",
            ),
        ] {
            let url: Url = typed.parse().unwrap();
            assert_eq!(url.to_uri().unwrap().to_string(), meant);
        }
        for typed in [
            "",
            "http://h/",
            "https:///a",
            "h:0",
            "h:65536",
            "h:x",
            "::1",
            "u:p@h",
            "/a",
            "a b",
        ] {
            assert!(typed.parse::<Url>().is_err(), "{typed}");
        }
    }

    #[test]
    fn redirects() {
        let base: Url = "https://a:1/b/c?q".parse().unwrap();
        for (location, meant) in [
            ("d e", "https://a:1/b/d%20e"),
            ("../../d#x", "https://a:1/d"),
            ("//other/d", "https://other/d"),
            ("https://[::1]:2?r", "https://[::1]:2/?r"),
        ] {
            assert_eq!(base.join(location.as_bytes()).unwrap().to_string(), meant);
        }
        for location in ["http://a:1/", "file:///etc/passwd", "other:443"] {
            assert!(base.join(location.as_bytes()).is_err(), "{location}");
        }
    }
}
