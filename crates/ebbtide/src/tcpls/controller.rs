//! The congestion controller of a session's sockets: one that the kernel has, or one that the peer
//! has sent as eBPF.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use ebbtide_proto::internal::tcpls::OptionId;
use socket2::SockRef;
use tokio::task::JoinHandle;

use super::kernel;
use super::program::Program;
use super::wire::Wire;

#[derive(Default)]
pub(super) struct Controller {
    name: Option<String>,
    /// Dropping it unregisters it. The kernel keeps it for the sockets that still use it.
    program: Option<Program>,
    loading: Option<(OptionId, JoinHandle<Result<Program, String>>)>,
}

impl Controller {
    /// For a new socket, which is better off with the system's controller than with none.
    pub(super) fn apply(&self, wire: &Wire) {
        if let Some(name) = &self.name
            && let Err(reason) = set(wire, name)
        {
            tracing::debug!(%reason, "a socket keeps the system's congestion controller");
        }
    }

    pub(super) fn choose<'a>(
        &mut self,
        name: String,
        mut wires: impl Iterator<Item = &'a Wire>,
    ) -> Result<(), String> {
        wires.try_for_each(|wire| set(wire, &name))?;
        (self.name, self.program) = (Some(name), None);
        Ok(())
    }

    /// The kernel's verifier takes milliseconds, so this runs beside the transfer.
    pub(super) fn load(&mut self, code: Bytes, id: OptionId) {
        self.loading = Some((
            id,
            tokio::task::spawn_blocking(move || Program::register(&code)),
        ));
    }

    #[inline]
    pub(super) fn poll_loaded<'a>(
        &mut self,
        cx: &mut Context<'_>,
        wires: impl Iterator<Item = &'a Wire>,
    ) -> Option<(OptionId, Result<(), String>)> {
        let Poll::Ready(loaded) = Pin::new(&mut self.loading.as_mut()?.1).poll(cx) else {
            return None;
        };
        let outcome = loaded
            .unwrap_or_else(|error| Err(error.to_string()))
            .and_then(|program| {
                self.choose(program.name().into(), wires)?;
                self.program = Some(program);
                Ok(())
            });
        Some((self.loading.take()?.0, outcome))
    }
}

fn set(wire: &Wire, name: &str) -> Result<(), String> {
    kernel::set_congestion(&SockRef::from(&wire.stream), name)
        .map_err(|error| format!("the kernel refused the congestion controller {name}: {error}"))
}
