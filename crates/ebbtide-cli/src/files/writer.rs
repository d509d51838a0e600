//! Writes received chunks to a file or a pipe, uncopied, without holding up the network thread.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes};
use tokio::sync::Notify;

use crate::limits;

/// Appends to a file. What the kernel takes at once is written in place; the rest goes through a
/// short queue to a disk thread, which is held only while there is something to write.
pub(crate) struct Writer {
    shared: Arc<Shared>,
    try_at_once: bool,
}

struct Shared {
    file: Arc<File>,
    queue: Mutex<Queue>,
    drained: Notify,
}

#[derive(Default)]
struct Queue {
    chunks: Vec<Bytes>,
    /// The weight of what is not yet written, that in the disk thread's hands included. It runs
    /// while this is above zero.
    unwritten: usize,
    /// Kept for good: a later write that succeeded would leave a hole.
    failure: Option<Arc<io::Error>>,
}

impl Writer {
    pub(crate) fn new(file: Arc<File>) -> Self {
        let shared = Shared {
            file,
            queue: Mutex::default(),
            drained: Notify::new(),
        };
        Self {
            shared: Arc::new(shared),
            try_at_once: cfg!(target_os = "linux"),
        }
    }

    /// Takes the chunk at once, even if cancelled, and returns when there is room for another.
    pub(crate) async fn write(&mut self, mut chunk: Bytes) -> io::Result<()> {
        if self.try_at_once && self.shared.backlog()? == 0 {
            match write_now(&self.shared.file, &chunk) {
                Ok(length) => chunk.advance(length),
                Err(error) => self.try_at_once = error.kind() == io::ErrorKind::WouldBlock,
            }
        }
        if chunk.is_empty() {
            return Ok(());
        }
        self.shared.enqueue(chunk);
        self.wait_for_backlog(limits::WRITE_QUEUE).await
    }

    /// Returns once the kernel has everything.
    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        self.wait_for_backlog(0).await
    }

    async fn wait_for_backlog(&self, at_most: usize) -> io::Result<()> {
        while self.shared.backlog()? > at_most {
            self.shared.drained.notified().await;
        }
        Ok(())
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn backlog(&self) -> io::Result<usize> {
        let queue = self.lock();
        match &queue.failure {
            Some(error) => Err(io::Error::new(error.kind(), error.clone())),
            None => Ok(queue.unwritten),
        }
    }

    fn enqueue(self: &Arc<Self>, chunk: Bytes) {
        let mut queue = self.lock();
        if queue.failure.is_some() {
            return;
        }
        if queue.unwritten == 0 {
            let shared = self.clone();
            tokio::task::spawn_blocking(move || shared.drain());
        }
        queue.unwritten += weight(&chunk);
        queue.chunks.push(chunk);
    }

    fn drain(&self) {
        let mut batch = Vec::new();
        loop {
            std::mem::swap(&mut batch, &mut self.lock().chunks);
            let outcome = write_all(&self.file, &batch);
            let written: usize = batch.drain(..).map(|chunk| weight(&chunk)).sum();
            let mut queue = self.lock();
            queue.unwritten -= written;
            queue.failure = outcome.err().map(Arc::new);
            let finished = queue.unwritten == 0 || queue.failure.is_some();
            drop(queue);
            self.drained.notify_one();
            if finished {
                return;
            }
        }
    }
}

fn weight(chunk: &Bytes) -> usize {
    chunk.len().max(limits::LEAST_QUEUED_CHUNK)
}

fn write_all(mut file: &File, chunks: &[Bytes]) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};

    let mut slices: Vec<_> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
    let mut slices = &mut slices[..];
    while !slices.is_empty() {
        match file.write_vectored(slices) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(length) => IoSlice::advance_slices(&mut slices, length),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // Whoever started this process may have left its stdout non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(file, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Writes as much as needs no waiting. A failure is left for the ordinary write to report.
#[cfg(target_os = "linux")]
fn write_now(file: &File, chunk: &[u8]) -> io::Result<usize> {
    use rustix::io::{ReadWriteFlags, pwritev2};
    const CURRENT_POSITION: u64 = u64::MAX;
    Ok(pwritev2(
        file,
        &[IoSlice::new(chunk)],
        CURRENT_POSITION,
        ReadWriteFlags::NOWAIT,
    )?)
}

#[cfg(not(target_os = "linux"))]
fn write_now(_: &File, _: &[u8]) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn order_holds_while_a_pipe_fills_and_empties() {
        for non_blocking in [false, true] {
            let (mut output, input) = io::pipe().unwrap();
            rustix::io::ioctl_fionbio(&input, non_blocking).unwrap();
            let reader = std::thread::spawn(move || {
                let mut all = Vec::new();
                output.read_to_end(&mut all).map(|_| all)
            });
            let mut rng = fastrand::Rng::with_seed(1);
            let mut content = vec![0; 8 * limits::WRITE_QUEUE];
            rng.fill(&mut content);
            let mut rest = Bytes::from(content.clone());
            let mut writer = Writer::new(Arc::new(OwnedFd::from(input).into()));
            while !rest.is_empty() {
                writer
                    .write(rest.split_to(rng.usize(..200_000).min(rest.len())))
                    .await
                    .unwrap();
                assert!(writer.shared.backlog().unwrap() <= limits::WRITE_QUEUE);
            }
            writer.flush().await.unwrap();
            drop(writer);
            assert!(reader.join().unwrap().unwrap() == content);
        }
    }

    #[tokio::test]
    async fn tiny_chunks_fill_the_queue_long_before_their_bytes_would() {
        let (_output, mut input) = io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&input, true).unwrap();
        while input.write(&[0; 4096]).is_ok() {}
        let mut writer = Writer::new(Arc::new(OwnedFd::from(input).into()));
        let taken = (0..10_000)
            .take_while(|_| writer.write("x".into()).now_or_never().is_some())
            .count();
        assert_eq!(taken, limits::WRITE_QUEUE / limits::LEAST_QUEUED_CHUNK);
    }
}
