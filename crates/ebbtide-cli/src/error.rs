//! The one error type: a kind for scripts, and a line for people that gives cause and remedy.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::process::ExitCode;

use serde::Serialize;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Error {
    pub(crate) kind: Kind,
    pub(crate) message: String,
}

/// Scripts match on these names, which `docs/tool.md` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Usage,
    Credentials,
    Listen,
    Connect,
    Certificate,
    Timeout,
    Unauthorized,
    NotFound,
    Http,
    Protocol,
    #[cfg(feature = "plugins")]
    Plugin,
    #[cfg(feature = "plugins")]
    Trust,
    Exists,
    Busy,
    Changed,
    DiskFull,
    Io,
    Device,
    Interrupted,
}

impl Error {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(
            Kind::Interrupted,
            "interrupted; run the same command again to carry on",
        )
    }

    /// A failure to `verb` the local file at `path`.
    pub(crate) fn file(verb: &str, path: &Path, error: &io::Error) -> Self {
        Self::io(format_args!("cannot {verb} {}", path.display()), error)
    }

    pub(crate) fn io(what: impl Display, error: &io::Error) -> Self {
        use io::ErrorKind::*;
        let (kind, remedy) = match error.kind() {
            StorageFull | QuotaExceeded => (
                Kind::DiskFull,
                "the disk is full, so free some space and run this again",
            ),
            FileTooLarge => (
                Kind::DiskFull,
                "the disk or `ulimit -f` allows no file this large, so make room and run this again",
            ),
            NotFound | NotADirectory => (Kind::NotFound, "check the path"),
            AlreadyExists => (Kind::Exists, "add --force to replace it"),
            IsADirectory => (Kind::Io, "name a file"),
            PermissionDenied | ReadOnlyFilesystem => (Kind::Io, "check its permissions and links"),
            ResourceBusy => (Kind::Busy, "wait for it to end"),
            BrokenPipe => (Kind::Io, "check the program that was reading it"),
            _ => (Kind::Io, "fix that and run this again"),
        };
        Self::new(kind, format!("{what}: {error}; {remedy}"))
    }

    pub(crate) fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self.kind {
            Kind::Usage => 2,
            Kind::Interrupted => 130,
            _ => 1,
        })
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
