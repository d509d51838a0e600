//! The `--plugin` flag, and the `plugin` command.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::{Subcommand, ValueHint};
use ebbtide_plugin::{Host, LoadError, MAX_PLUGIN_BYTES, shipped};

use crate::error::{Error, Kind, Result};

mod describe;
mod export;
mod flag;
mod new;

pub(crate) use self::flag::{Spec, install, note_inactive, note_tcp};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the plugins that are built in
    List,
    /// Check a plugin, and show what it hooks and asks for
    Inspect {
        /// A plugin that is built in, or a file
        #[arg(value_name = "NAME|FILE")]
        plugin: String,
    },
    /// Start a plugin of your own, in Rust
    New {
        /// The folder to make, which also names the plugin
        #[arg(value_hint = ValueHint::DirPath)]
        dir: PathBuf,
    },
    #[command(flatten)]
    Trust(crate::trust::Command),
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::List => describe::list(),
        Command::Inspect { plugin } => describe::inspect(&plugin),
        Command::New { dir } => new::run(&dir),
        Command::Trust(command) => crate::trust::run(command),
    }
}

/// The process's one host, so that no module is compiled twice.
pub(crate) fn host() -> Result<Host> {
    static HOST: OnceLock<Result<Host, LoadError>> = OnceLock::new();
    let host = HOST.get_or_init(Host::new).clone();
    host.map_err(|error| Error::new(Kind::Plugin, format!("{error}; do without plugins")))
}

/// The file of a plugin that is built in, or else what is at this path.
pub(crate) fn read(source: &str) -> Result<Cow<'static, [u8]>> {
    if let Some(file) = shipped::get(source) {
        return Ok(file.into());
    }
    let (path, mut content) = (Path::new(source), Vec::new());
    // One byte more than is allowed shows that it is too large.
    let limit = MAX_PLUGIN_BYTES as u64 + 1;
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut content)) {
        Ok(_) => Ok(content.into()),
        Err(_) if !path.exists() => Err(Error::new(
            Kind::NotFound,
            format!("{source} is neither a plugin's name nor a file; see `ebbtide plugin list`"),
        )),
        Err(error) => Err(Error::file("read", path, &error)),
    }
}

fn unusable(source: &str, error: &LoadError) -> Error {
    let remedy = match error {
        LoadError::Refused(what) if what.contains("permission") => {
            "if you trust it with the connection's data, add grant=PERMISSION to its settings"
        }
        LoadError::Refused(_) => "its manifest must ask for less",
        LoadError::Abi(_) => "use a build of it for this version of ebbtide",
        _ => "check the file, or build it again",
    };
    let message = format!("cannot use {source}: {error}; {remedy}");
    Error::new(Kind::Plugin, message)
}
