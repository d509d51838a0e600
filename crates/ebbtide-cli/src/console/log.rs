//! `--log-format json`: each line on stderr as an object.

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer};

/// `fields` is an object with a `message`. Scripts rely on these names.
pub(super) fn record(level: Level, mut fields: Value) -> String {
    let mut time = String::new();
    _ = SystemTime.format_time(&mut Writer::new(&mut time));
    fields["time"] = time.into();
    fields["level"] = level.as_str().to_ascii_lowercase().into();
    super::escape_json(&fields.to_string())
}

/// The library's events, with their fields.
pub(super) struct LibraryLog;

impl<S: Subscriber> Layer<S> for LibraryLog {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (about, mut fields) = (event.metadata(), Fields(Map::new()));
        fields.0.insert("message".into(), "".into());
        event.record(&mut fields);
        fields.0.insert("target".into(), about.target().into());
        super::write_line(record(*about.level(), fields.0.into()));
    }
}

struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.insert(field.name().into(), value.into());
    }
}
