//! Downgrade protection (RFC 9368 §4).

use ebbtide_proto::{Side, Version};

use crate::peer::code::*;
use crate::peer::{BarePeer, Kind, Parameters, Rig, VERSIONS, every_target};

/// Each version that a client may open in, with each that it can be pushed to.
fn downgrades() -> impl Iterator<Item = (Version, Version)> {
    let pairs = VERSIONS.into_iter().flat_map(|a| VERSIONS.map(|b| (a, b)));
    // A client that accepts v1 opens in it.
    pairs.filter(|(preferred, other)| preferred != other && *other != Version::V1)
}

fn another(version: Version) -> Version {
    VERSIONS
        .into_iter()
        .find(|other| *other != version)
        .unwrap()
}

/// Answers the client's first flight with a Version Negotiation packet that lists the rig's version.
fn negotiate(rig: &mut Rig) {
    let server_id = rig.session.ids[Side::Server as usize].take();
    let packet = rig.session.version_negotiation(&[rig.version.number()]);
    rig.session.ids[Side::Server as usize] = server_id;
    rig.heard.clear();
    rig.inject(packet);
    rig.wait(1);
    assert_eq!(rig.heard[0].version, rig.version);
}

#[test]
fn a_forged_version_negotiation_packet_is_found_out() {
    for (preferred, other) in downgrades() {
        for is_forged in [false, true] {
            let mut rig = Rig::new(other, Side::Client);
            rig.sim.client_config.versions(&[preferred, other]);
            let supported = [other, preferred];
            rig.sim
                .server_config
                .versions(&supported[..=usize::from(is_forged)]);
            rig.sim.up.conditions.loss = 1.0;
            rig.start();
            rig.sim.up.conditions.loss = 0.0;
            negotiate(&mut rig);
            if is_forged {
                // The server switches back, so that is the version of its short headers.
                rig.version = preferred;
                rig.assert_closed(VERSION_NEGOTIATION_ERROR);
            } else {
                rig.assert_open();
                assert!(!rig.target().is_handshaking());
            }
        }
    }
}

/// RFC 8999 §6
#[test]
fn a_version_negotiation_packet_with_no_versions_or_a_truncated_one_is_ignored() {
    for version in VERSIONS {
        for cut in [4, 1] {
            let mut rig = Rig::new(version, Side::Client);
            rig.start_bare();
            let mut packet = rig.session.version_negotiation(&[0x1a2a_3a4a]);
            packet.truncate(packet.len() - cut);
            rig.inject(packet);
            rig.assert_open();
        }
    }
}

#[test]
fn after_negotiation_the_server_must_list_its_versions() {
    for (preferred, other) in downgrades() {
        let (chosen, hidden) = (other.number(), preferred.number());
        for information in [&[][..], &[chosen], &[chosen, chosen, hidden]] {
            let mut rig = Rig::new(other, Side::Client);
            rig.sim.client_config.versions(&[preferred, other]);
            let mut peer = BarePeer::new(&mut rig);
            negotiate(peer.rig);
            if !information.is_empty() {
                peer.parameters.set_versions(information);
            }
            peer.handshake();
            rig.assert_closed(VERSION_NEGOTIATION_ERROR);
        }
    }
}

#[test]
fn a_chosen_version_that_is_not_that_of_the_packets() {
    for (version, target) in every_target() {
        let numbers = [another(version), another(version), version].map(Version::number);
        let mut rig = Rig::new(version, target);
        let mut peer = BarePeer::new(&mut rig);
        peer.parameters.set_versions(&numbers);
        peer.handshake();
        rig.assert_closed(VERSION_NEGOTIATION_ERROR);
    }
}

#[test]
fn a_switch_that_the_server_does_not_confirm() {
    for (original, switched) in downgrades() {
        let (from, to) = (original.number(), switched.number());
        for information in [&[to, to][..], &[], &[from, from, to]] {
            let mut rig = Rig::new(switched, Side::Client);
            rig.sim.client_config.versions(&[original, switched]);
            let mut peer = BarePeer::new(&mut rig);
            if !information.is_empty() {
                peer.parameters.set_versions(information);
            }
            peer.handshake();
            match information.first() == Some(&to) {
                true => rig.assert_open(),
                false => rig.assert_closed(VERSION_NEGOTIATION_ERROR),
            }
            assert_eq!(rig.target().version(), switched);
        }
    }
}

#[test]
fn a_switch_to_a_version_not_offered_is_ignored() {
    for version in VERSIONS {
        let mut rig = Rig::new(another(version), Side::Client);
        rig.sim.client_config.versions(&[version]);
        let mut peer = BarePeer::new(&mut rig);
        peer.parameters.set_versions(&[another(version).number()]);
        peer.handshake();
        assert!(rig.acked(Kind::Initial).is_empty());
        assert_eq!(rig.target().version(), version);
    }
}

#[test]
fn malformed_version_information() {
    for (version, target) in every_target() {
        let (ours, other) = (version.number(), another(version).number());
        let list = |numbers: &[u32]| numbers.iter().flat_map(|n| n.to_be_bytes()).collect();
        let mut values: Vec<Vec<u8>> = vec![vec![], list(&[0, ours]), list(&[ours, ours, 0])];
        values.push([list(&[ours, ours]), vec![1]].concat());
        if target == Side::Server {
            values.push(list(&[ours, other]));
        }
        for value in values {
            let mut rig = Rig::new(version, target);
            let mut peer = BarePeer::new(&mut rig);
            peer.parameters.set(Parameters::VERSION_INFORMATION, &value);
            peer.handshake();
            rig.assert_closed(TRANSPORT_PARAMETER_ERROR);
        }
    }
}
