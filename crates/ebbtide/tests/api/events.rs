//! What the library tells `tracing`.

use std::cell::RefCell;
use std::fmt::{self, Write};
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::support::*;

thread_local! {
    static LINES: RefCell<Vec<String>> = RefCell::default();
}

/// Keeps each thread's events apart. One global subscriber serves all tests, because `tracing`
/// caches for the whole process whether anyone listens.
struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("ebbtide")
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        LINES.with_borrow_mut(|lines| lines.push(line));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

pub(crate) fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
    LINES.take();
}

/// How many of this test's events contain all of `parts`.
pub(crate) fn count(parts: &[&str]) -> usize {
    let matches = |line: &&String| parts.iter().all(|part| line.contains(part));
    LINES.with_borrow(|lines| lines.iter().filter(matches).count())
}

#[test]
fn a_connection_traces_its_life_quietly_and_escapes_the_peer() {
    run(async {
        let pair = Setup::new().pair().await;
        let remote = format!("remote={}", pair.client.remote_address());
        pair.client.migrate(bind(V4)).await.unwrap();
        pair.exchange(100).await;
        pair.server.close(code(3), b"\x1b[2Jgone");
        pair.client.closed().await;

        assert_eq!(count(&["DEBUG", "connected", "reverso", &remote]), 1);
        assert_eq!(count(&["DEBUG", "migrated"]), 2);
        assert_eq!(count(&["DEBUG", "connection ended", "gone", &remote]), 1);
        assert_eq!(count(&["\x1b"]) + count(&["INFO"]) + count(&["ERROR"]), 0);
    });
}
