//! What a client does for a TCPLS connection besides using it.

use std::path::Path;

use bytes::Bytes;
use ebbtide::tcpls::{Middlebox, Notice, TcpOption, Tcpls};

use crate::error::{Error, Result};
use crate::{console, limits, units};

/// Reads the file of `--offer-ebpf`.
pub(super) fn load_program(path: &Path) -> Result<Bytes> {
    let size = std::fs::metadata(path)
        .map_err(|error| Error::file("read", path, &error))?
        .len();
    if size > limits::PROGRAM_BYTES {
        return Err(Error::usage(format!(
            "{} is over {}; give --offer-ebpf a compiled congestion controller",
            path.display(),
            units::size(limits::PROGRAM_BYTES),
        )));
    }
    let code = std::fs::read(path).map_err(|error| Error::file("read", path, &error))?;
    Ok(code.into())
}

/// The transfer goes on whatever the answer is.
pub(super) async fn offer(controls: Tcpls, program: Bytes) {
    match controls.send_option(&TcpOption::Program(program)).await {
        Ok(()) => console::note("the server now uses the offered congestion controller"),
        Err(error) => console::warn(format_args!(
            "the server keeps its congestion controller: {error}"
        )),
    }
}

/// Says what happens to the TCP connections, until the session ends.
pub(super) async fn watch(controls: Tcpls) {
    let mut has_named_proxy = false;
    while let Ok(notice) = controls.notice().await {
        match notice {
            Notice::Middlebox(path, Middlebox::Proxy)
                if !std::mem::replace(&mut has_named_proxy, true) =>
            {
                console::note(format_args!(
                    "a proxy splits the TCP connection on path {path}; it cannot read the data"
                ));
            }
            Notice::Middlebox(path, middlebox) => {
                console::detail(format_args!("path {path} crosses a middlebox: {middlebox}"))
            }
            Notice::Lost(path, why) => console::detail(format_args!("path {path}: {why}")),
            Notice::JoinFailed(path, why) => {
                console::detail(format_args!("path {path} could not join: {why}"))
            }
            Notice::OptionReceived(_, Ok(())) => {
                console::detail("applied a TCP option from the server")
            }
            Notice::OptionReceived(_, Err(why)) => {
                console::note(format_args!("the server sent a TCP option, and {why}"))
            }
            _ => {}
        }
    }
}
