//! What an application sees of a path, whatever carries it.

use std::fmt;

use crate::VarInt;

/// Names a path within its connection. Both ends use the same one, and none is used twice.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(pub(crate) u32);

impl PathId {
    /// The path of the handshake.
    pub const INITIAL: Self = Self(0);
}

impl From<u32> for PathId {
    fn from(id: u32) -> Self {
        Self(id)
    }
}

impl From<PathId> for u32 {
    fn from(id: PathId) -> Self {
        id.0
    }
}

impl From<PathId> for u64 {
    fn from(id: PathId) -> Self {
        id.0.into()
    }
}

impl fmt::Display for PathId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a path should be used.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathStatus {
    /// For any data.
    #[default]
    Available,
    /// Only while no available path works.
    Backup,
}

/// Whether a path delivers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathHealth {
    /// The peer has yet to answer on it.
    Validating,
    /// It does.
    Working,
    /// It has fallen silent. It is probed, and works again as soon as the peer answers.
    Failing,
}

/// Why a path was closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathClosure {
    /// This end closed it.
    Local,
    /// The peer closed it, with this code.
    Peer(VarInt),
    /// The peer never answered on it.
    Unreachable,
}

impl fmt::Display for PathClosure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.write_str("the path was closed locally"),
            Self::Peer(code) => write!(f, "the peer closed the path (code {:#x})", code.0),
            Self::Unreachable => f.write_str("the peer did not answer on the path"),
        }
    }
}
