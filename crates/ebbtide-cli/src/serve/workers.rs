//! A server's threads, each with an event loop and a shard of the endpoint.

use std::io;
use std::net::TcpListener;

use ebbtide::{Endpoint, Shard};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::limits;

pub(super) struct Worker {
    pub(super) runtime: Handle,
    pub(super) endpoint: Endpoint,
    pub(super) listeners: Vec<TcpListener>,
    /// The thread ends when this is dropped.
    _life: Option<oneshot::Sender<()>>,
}

impl Worker {
    /// The first shard runs on the caller's thread.
    pub(super) fn start((index, mut shard): (usize, Shard)) -> io::Result<Self> {
        let (mut runtime, mut life) = (Handle::current(), None);
        if index > 0 {
            let (own, (alive, ended)) = (crate::runtime(1)?, oneshot::channel());
            (runtime, life) = (own.handle().clone(), Some(alive));
            let thread = std::thread::Builder::new().name(format!("shard {index}"));
            thread.spawn(move || {
                let _never_sent = own.block_on(ended);
                own.shutdown_timeout(limits::CLOSE_TIMEOUT);
            })?;
        }
        let listeners = shard.take_listeners();
        for listener in &listeners {
            listener.set_nonblocking(true)?;
        }
        let endpoint = {
            let _context = runtime.enter();
            shard.start()?
        };
        Ok(Self {
            runtime,
            endpoint,
            listeners,
            _life: life,
        })
    }
}
