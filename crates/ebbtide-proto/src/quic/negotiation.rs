//! Choosing a version, and checking that nobody tampered with the choice (RFC 9368).
//!
//! All of our versions are compatible with each other: their first flights carry the same hello.

use crate::Version;
use crate::error::{Code, TransportError};
use crate::wire::params::VersionInformation;

/// The version to open in: v1 if it is acceptable, since every server speaks it.
pub(crate) fn opening(acceptable: &[Version]) -> Option<Version> {
    acceptable
        .iter()
        .copied()
        .find(|version| *version == Version::V1)
        .or(acceptable.first().copied())
}

/// Our most preferred version among those that a server lists.
pub(crate) fn preferred(acceptable: &[Version], listed: &[u32]) -> Option<Version> {
    acceptable
        .iter()
        .copied()
        .find(|version| listed.contains(&version.number()))
}

pub(crate) fn information(chosen: Version, available: &[Version]) -> VersionInformation {
    VersionInformation {
        chosen: chosen.number(),
        available: available.iter().map(|v| v.number()).collect(),
    }
}

/// A server's choice for a client that opened in `original`.
pub(crate) fn select(
    original: Version,
    client: Option<&VersionInformation>,
    supported: &[Version],
) -> Result<Version, TransportError> {
    let Some(client) = client else {
        return Ok(original);
    };
    if client.chosen != original.number() {
        return Err(tampered(
            "the client's packets are not in the version that it chose",
        ));
    }
    let mut offered = client
        .available
        .iter()
        .filter_map(|number| Version::from_number(*number));
    Ok(offered
        .find(|version| supported.contains(version))
        .unwrap_or(original))
}

/// A client's check of the server's authenticated account (§4). If
/// `after_negotiation_packet`, it was such a packet, which anyone can forge, that made us open in
/// `original`.
pub(crate) fn verify(
    server: Option<&VersionInformation>,
    original: Version,
    negotiated: Version,
    after_negotiation_packet: bool,
    acceptable: &[Version],
) -> Result<(), TransportError> {
    let Some(server) = server else {
        // §8: a server that speaks only v1 need not know of this extension.
        let plain =
            negotiated == original && (!after_negotiation_packet || original == Version::V1);
        return if plain {
            Ok(())
        } else {
            Err(tampered("the server did not confirm the version"))
        };
    };
    if server.chosen != negotiated.number() {
        return Err(tampered(
            "the server's packets are not in the version that it chose",
        ));
    }
    let listed = [&server.available[..], &[server.chosen]].concat();
    let same_choice =
        !server.available.is_empty() && preferred(acceptable, &listed) == Some(original);
    if after_negotiation_packet && !same_choice {
        return Err(tampered(
            "the Version Negotiation packet left out a version of the server's",
        ));
    }
    Ok(())
}

fn tampered(reason: &'static str) -> TransportError {
    Code::VERSION_NEGOTIATION_ERROR.because(reason)
}
