//! qlog traces, as the `qlog` crate reads them.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use ebbtide_proto::{Dir, Side, TransportConfig, WhenFull};
use ebbtide_sim::{Admission, Identity, Sim};
use qlog::reader::{Event, QlogSeqReader};
use serde_json::Value;

use crate::support::*;

/// Has a connection send every kind of packet and frame.
fn do_everything(sim: &mut Sim, traces: &Traces) {
    let limits = |config: &mut TransportConfig| {
        config
            .max_concurrent_bidi_streams(2)
            .initial_stream_window(20_000)
            .initial_connection_window(30_000);
    };
    sim.client_config.early_data(true);
    sim.server_config.early_data(true);
    sim.transport(|config| {
        limits(config);
        config
    });
    settled(sim);
    sim.transport(|config| {
        limits(config);
        traces.attach(config)
    });
    let handle = sim.start();
    let streams = client(sim, handle).streams();
    let ids: Vec<_> = std::iter::from_fn(|| streams.open(Dir::Bi)).collect();
    for &id in &ids {
        streams.write(id, &[0; 50_000]).unwrap();
    }
    let pair = sim.establish(handle);
    sim.run_for(ms(500));
    for id in ids {
        let streams = sim.end(pair, Side::Server).streams();
        streams.stop(id, 1u32.into()).unwrap();
        streams.reset(id, 2u32.into()).unwrap();
    }
    download(sim, pair, 1_000_000);
    let (now, client) = (sim.now, sim.end(pair, Side::Client));
    client
        .send_datagram(Bytes::from_static(b"hello"), WhenFull::Block, None)
        .unwrap();
    client.migrate(now, ELSEWHERE).unwrap();
    sim.run_for(ms(500));
    sim.end(pair, Side::Client).rotate_connection_ids();
    sim.run_for(ms(500));
    sim.end(pair, Side::Client).ping();
    sim.run_for(ms(500));
    close(sim, pair, Side::Client);
    sim.run_for(RTT);
}

/// The events of a trace, each of which must have come through the crate's types unchanged.
fn parse(traces: &Traces, side: Side) -> Vec<Value> {
    let reader = QlogSeqReader::new(Box::new(io::Cursor::new(traces.text(side)))).unwrap();
    let (read, written): (Vec<_>, _) = (reader.collect(), traces.events(side));
    assert_eq!(read.len(), written.len());
    for (read, written) in read.iter().zip(&written) {
        let Event::Qlog(event) = read else {
            panic!("untyped: {written}");
        };
        let typed = serde_json::to_value(event).unwrap();
        assert!(is_within(written, &typed), "{written} was read as {typed}");
    }
    assert!(written.is_sorted_by_key(|event| event["time"].as_f64()));
    written
}

/// Whether `whole` has all that `part` has. The crate ignores fields that it does not know.
fn is_within(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(part), _) => part
            .iter()
            .all(|(key, value)| is_within(value, &whole[key])),
        // The crate writes a range of one packet as one number.
        (Value::Array(part), Value::Array(whole)) => {
            let mut pairs = part.iter().zip(whole.iter().chain(whole.last()));
            part.len() <= whole.len() + 1 && pairs.all(|(part, whole)| is_within(part, whole))
        }
        (Value::Number(part), Value::Number(whole)) => {
            (part.as_f64().unwrap() - whole.as_f64().unwrap()).abs() < 0.001
        }
        _ => part == whole,
    }
}

fn words(text: &str) -> BTreeSet<&str> {
    text.split_whitespace().collect()
}

fn distinct<'a>(values: impl Iterator<Item = &'a Value>) -> BTreeSet<&'a str> {
    values.filter_map(Value::as_str).collect()
}

#[test]
fn every_event_packet_and_frame_is_read_as_its_own_type() {
    for mut sim in sims() {
        let traces = Traces::default();
        do_everything(&mut sim, &traces);
        let events = SIDES.map(|side| parse(&traces, side)).concat();
        assert_eq!(
            distinct(events.iter().map(|event| &event["name"])),
            words(
                "quic:packet_sent quic:packet_received quic:packet_lost quic:version_information
                 quic:connection_state_updated quic:mtu_updated quic:recovery_metrics_updated
                 quic:connection_closed"
            )
        );
        assert_eq!(
            distinct(
                events
                    .iter()
                    .map(|event| &event["data"]["header"]["packet_type"])
            ),
            words("initial 0RTT handshake 1RTT")
        );
        let frames = || {
            events
                .iter()
                .filter_map(|event| event["data"]["frames"].as_array())
                .flatten()
        };
        assert_eq!(
            distinct(frames().map(|frame| &frame["frame_type"])),
            words(
                "padding ping ack reset_stream stop_sending crypto new_token stream max_data
                 max_stream_data max_streams data_blocked stream_data_blocked streams_blocked
                 new_connection_id retire_connection_id path_challenge path_response
                 connection_close handshake_done datagram unknown"
            )
        );
        // The schema has no names for IMMEDIATE_ACK and ACK_FREQUENCY.
        let unknown: BTreeSet<_> = frames()
            .filter_map(|frame| frame["frame_type_bytes"].as_u64())
            .collect();
        assert_eq!(unknown, [0x1f, 0xaf].into());
    }
}

#[test]
fn a_trace_says_who_ended_the_connection_and_why() {
    let endings: [(fn(&mut Sim), _, _); 5] = [
        (|_| {}, "local", "idle_timeout"),
        (
            |sim| sim.up.conditions.loss = 1.0,
            "local",
            "handshake_timeout",
        ),
        (
            |sim| sim.server.admission = Admission::Refuse,
            "remote",
            "error",
        ),
        (
            |sim| _ = sim.server_config.versions(&[]),
            "local",
            "version_mismatch",
        ),
        (
            |sim| sim.server_config = Identity::new(&rcgen::PKCS_ED25519, 0).server(),
            "local",
            "error",
        ),
    ];
    for (prepare, initiator, trigger) in endings {
        for mut sim in sims() {
            let traces = Traces::default();
            sim.transport(|config| traces.attach(config));
            prepare(&mut sim);
            sim.start();
            sim.run_for(ms(60_000));
            let events = parse(&traces, Side::Client);
            let closed = events
                .iter()
                .find(|event| event["name"] == "quic:connection_closed");
            let data = &closed.unwrap()["data"];
            assert_eq!([&data["initiator"], &data["trigger"]], [initiator, trigger]);
        }
    }
}

#[test]
fn a_trace_that_cannot_be_written_does_not_harm_the_connection() {
    for mut sim in sims() {
        sim.transport(|config| config.qlog(|_, _| Some(Box::new(io::Cursor::new([0; 2000])))));
        let pair = sim.connect();
        exchange(&mut sim, pair, 100_000);
    }
}
