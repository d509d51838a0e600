//! All that the tool prints. Messages go to stderr and results to stdout, and both are escaped
//! here, so that no file name or peer can steer the terminal.

mod log;

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write as _};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::args::{LogFormat, OutputArgs};
use crate::error::{Error, Result};

static CONSOLE: OnceLock<Console> = OnceLock::new();

struct Console {
    options: OutputArgs,
    bars: MultiProgress,
    /// `--json` promises exactly one object.
    answered: AtomicBool,
}

impl Console {
    fn new(options: OutputArgs) -> Self {
        let is_plain = options.log_format == LogFormat::Text && !options.quiet;
        let target = match io::stderr().is_terminal() && is_plain {
            true => ProgressDrawTarget::stderr(),
            false => ProgressDrawTarget::hidden(),
        };
        Self {
            options,
            bars: MultiProgress::with_draw_target(target),
            answered: false.into(),
        }
    }
}

fn console() -> &'static Console {
    CONSOLE.get_or_init(|| Console::new(OutputArgs::default()))
}

pub(crate) fn configure(options: &OutputArgs) {
    CONSOLE.get_or_init(|| Console::new(*options));
    let level = match (options.quiet, options.verbose) {
        (true, _) => Level::ERROR,
        (false, 0) => Level::WARN,
        (false, 1) => Level::INFO,
        (false, 2) => Level::DEBUG,
        (false, _) => Level::TRACE,
    };
    let library_log = tracing_subscriber::fmt::layer()
        .without_time()
        .with_writer(io::stderr);
    let library_log = match options.log_format {
        LogFormat::Text => library_log.boxed(),
        LogFormat::Json => log::LibraryLog.boxed(),
    };
    tracing_subscriber::registry()
        .with(library_log.with_filter(Targets::new().with_target("ebbtide", level)))
        .init();
}

pub(crate) fn wants_json() -> bool {
    console().options.json
}

pub(crate) fn is_verbose() -> bool {
    console().options.verbose > 0
}

/// A line that only `-v` shows.
pub(crate) fn detail(line: impl Display) {
    detail_with(line, json!({}));
}

/// The same, with an object of its parts for the JSON log.
pub(crate) fn detail_with(line: impl Display, fields: Value) {
    if is_verbose() {
        say(Level::INFO, line, fields);
    }
}

/// A line that `-q` hides.
pub(crate) fn note(line: impl Display) {
    if !console().options.quiet {
        answer(line);
    }
}

/// A line that the user has asked for, which not even `-q` hides.
pub(crate) fn answer(line: impl Display) {
    say(Level::INFO, line, json!({}));
}

pub(crate) fn warn(line: impl Display) {
    if !console().options.quiet {
        say(Level::WARN, line, json!({}));
    }
}

pub(crate) fn error(error: &Error) {
    say(Level::ERROR, error, json!({ "kind": error.kind }));
}

/// Reports the failure of the whole command.
pub(crate) fn fail(cause: &Error) {
    error(cause);
    // If stdout is what failed, stderr has just said so.
    let _ = json(&json!({ "ok": false, "error": cause }));
}

/// Prints a command's result on stdout: `object` under `--json`, and otherwise `text`.
pub(crate) fn result(text: &str, object: &impl Serialize) -> Result<()> {
    match wants_json() {
        true => json(object),
        false => print(text),
    }
}

/// Prints `object` if `--json` was given and nothing has answered it yet.
pub(crate) fn json(object: &impl Serialize) -> Result<()> {
    if !wants_json() || console().answered.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    // The report of a large tree is not put together in memory.
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    let written = object.serialize(&mut serde_json::Serializer::with_formatter(
        &mut stdout,
        Escaping,
    ));
    (written.map_err(io::Error::from))
        .and_then(|()| writeln!(stdout))
        .and_then(|()| stdout.flush())
        .map_err(|error| Error::io("cannot write to stdout", &error))
}

/// Passes each string through [`escape_json`].
struct Escaping;

impl serde_json::ser::Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        to.write_all(escape_json(text).as_bytes())
    }
}

/// serde_json lets DEL, C1 and direction controls through. They can only be inside strings.
fn escape_json(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match is_unprintable(c) {
            true => drop(write!(safe, "\\u{:04x}", u32::from(c))),
            false => safe.push(c),
        }
    }
    safe
}

/// A bar that is drawn only on a terminal, and that messages do not tear.
pub(crate) fn progress_bar() -> ProgressBar {
    console().bars.add(ProgressBar::no_length())
}

/// Spells out the characters that would move the cursor or reorder the text around them.
pub(crate) fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match is_unprintable(c) {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe
}

fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn say(level: Level, line: impl Display, mut fields: Value) {
    write_line(match (console().options.log_format, level) {
        (LogFormat::Json, _) => {
            fields["message"] = line.to_string().into();
            log::record(level, fields)
        }
        (_, Level::ERROR) => escape(&format!("error: {line}")),
        (_, Level::WARN) => escape(&format!("warning: {line}")),
        _ => escape(&line.to_string()),
    });
}

fn write_line(line: String) {
    let line = line + "\n";
    // With stderr gone there is nobody left to tell.
    let _ = console()
        .bars
        .suspend(|| io::stderr().write_all(line.as_bytes()));
}

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{text}")
        .and_then(|()| stdout.flush())
        .map_err(|error| Error::io("cannot write to stdout", &error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelled_out_and_other_text_is_kept() {
        assert_eq!(
            escape("a\x1b[2J\n\u{9b}\u{202e}é日"),
            r"a\u{1b}[2J\n\u{9b}\u{202e}é日"
        );
    }
}
