//! What an application can do with a connection's extensions.

use bytes::Bytes;

use crate::carrier::Core;
use crate::extension::{AttachError, CallError, Definition};
use crate::shared::{ConnectionState, Topic};
use crate::{Connection, ConnectionError, now};

impl Connection {
    /// The names of the active extensions, or after the close, of those that were. A connection
    /// over TCP has none.
    pub fn extensions(&self) -> Vec<String> {
        match &self.shared().lock().proto {
            Core::Quic(quic) => quic.extensions(),
            Core::Tcp(_) => Vec::new(),
        }
    }

    /// Attaches an extension to this connection alone.
    pub fn attach_extension(&self, definition: Definition) -> Result<(), AttachError> {
        self.shared().update(|state| match &mut state.proto {
            Core::Quic(quic) => quic.attach_extension(now(), definition),
            Core::Tcp(_) => Err(AttachError::Unavailable),
        })
    }

    /// Runs an operation that an extension offers to applications, and returns its result and
    /// output.
    pub fn call_extension(
        &self,
        operation: &str,
        input: &[u8],
    ) -> Result<(u64, Vec<u8>), CallError> {
        self.shared().update(|state| match &mut state.proto {
            Core::Quic(quic) => quic.call_extension(now(), operation, input),
            Core::Tcp(_) => Err(CallError::Unknown),
        })
    }

    /// Waits for the next message from the extension of this name. The newest mebibyte of them is
    /// kept, and can still be read once the connection has ended.
    ///
    /// Cancel safe: no message is lost.
    pub async fn read_extension_message(&self, name: &str) -> Result<Bytes, ConnectionError> {
        let read = |state: &mut ConnectionState| match &mut state.proto {
            Core::Quic(quic) => quic.read_extension_message(name),
            Core::Tcp(_) => None,
        };
        self.shared().wait_for(Topic::Lifecycle, read).await
    }
}
