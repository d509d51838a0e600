//! Where a forwarded port leads.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::client::Origin;

/// The default template of RFC 9298, section 2, up to its variables.
const UDP_PATH: &str = "/.well-known/masque/udp/";

/// A host and a port, in one spelling, so that `--allow` can compare them. Names stay names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target(pub(crate) Origin);

impl Target {
    pub(crate) fn udp_path(&self) -> String {
        let Origin { host, port } = &self.0;
        format!("{UDP_PATH}{}/{port}/", host.replace(':', "%3A"))
    }

    pub(crate) fn from_udp_path(path: &str) -> Option<Self> {
        let variables = path.strip_prefix(UDP_PATH)?.strip_suffix('/')?;
        let (host, port) = variables.split_once('/')?;
        let host = percent_decode_str(host).decode_utf8().ok()?;
        match host.contains(':') {
            true => format!("[{host}]:{port}").parse().ok(),
            false => format!("{host}:{port}").parse().ok(),
        }
    }
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected a host and a port, such as db.internal:5432 or [::1]:22";
        let (_, port) = text.rsplit_once(':').ok_or(FORM)?;
        if port.is_empty() || !port.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(FORM);
        }
        let mut origin: Origin = text.parse().map_err(|_| FORM)?;
        if let Ok(ip) = origin.host.parse::<IpAddr>() {
            origin.host = ip.to_canonical().to_string();
        }
        Ok(Self(origin))
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_target_are_equal_and_survive_the_template() {
        for (typed, meant) in [
            ("DB.Internal:05432", "db.internal:5432"),
            ("[2001:DB8:0::1]:53", "[2001:db8::1]:53"),
            ("[::ffff:192.0.2.1]:443", "192.0.2.1:443"),
        ] {
            let target: Target = typed.parse().unwrap();
            assert_eq!(target.to_string(), meant);
            assert_eq!(Target::from_udp_path(&target.udp_path()), Some(target));
        }
        let target: Target = "[2001:db8::42]:443".parse().unwrap();
        assert_eq!(
            target.udp_path(),
            "/.well-known/masque/udp/2001%3Adb8%3A%3A42/443/"
        );
    }

    #[test]
    fn a_target_needs_both_its_parts() {
        for text in [
            "db", "db:", ":22", "[::1]", "::1:22", "db:0", "*:22", "a@b:22",
        ] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
        for variables in ["db/", "db//", "/53/", "db/53", "db/53/x/", "%ff/53/"] {
            assert_eq!(
                Target::from_udp_path(&format!("{UDP_PATH}{variables}")),
                None
            );
        }
    }
}
