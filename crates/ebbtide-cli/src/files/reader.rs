//! A file as a message body.
//!
//! This is the hot path of `serve` and `put`. What is in the page cache is read on the network
//! thread into reused buffers; only a read that would wait for the disk goes to another thread.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::task::JoinHandle;

use super::Version;
use crate::limits;

/// Yields part of one version of a file, or fails: no byte of another version is ever sent.
pub(crate) struct FileBody {
    file: Arc<File>,
    version: Version,
    remaining: Range<u64>,
    strategy: Strategy,
    waiting: Option<JoinHandle<io::Result<Bytes>>>,
}

impl FileBody {
    pub(crate) fn new(file: Arc<File>, version: Version, range: Range<u64>) -> Self {
        Self {
            file,
            version,
            remaining: range,
            strategy: Strategy::TryCache,
            waiting: None,
        }
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            None => {
                let (offset, version) = (self.remaining.start, self.version);
                let mut buffer = POOL.lend(self.remaining.end - offset);
                if let Some(length) = self.strategy.read_now(&self.file, buffer.space(), offset) {
                    return Poll::Ready(buffer.seal(length, &self.file, version));
                }
                let file = self.file.clone();
                self.waiting.insert(tokio::task::spawn_blocking(move || {
                    let length = file.read_at(buffer.space(), offset)?;
                    buffer.seal(length, &file, version)
                }))
            }
        };
        let read = ready!(Pin::new(waiting).poll(cx));
        self.waiting = None;
        Poll::Ready(read?)
    }
}

impl http_body::Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.remaining.is_empty() {
            return Poll::Ready(None);
        }
        let chunk = ready!(self.poll_chunk(cx))?;
        self.remaining.start += chunk.len() as u64;
        Poll::Ready(Some(Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.remaining.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining.end - self.remaining.start)
    }
}

#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
enum Strategy {
    /// Ask the kernel for only what it has cached.
    TryCache,
    /// The file system lives in memory, so no read waits.
    InMemory,
    /// The kernel cannot tell whether a read would wait.
    OtherThread,
}

impl Strategy {
    /// Reads without waiting for a disk. A failure is left for the ordinary read to report.
    #[cfg(target_os = "linux")]
    fn read_now(&mut self, file: &File, buffer: &mut [u8], offset: u64) -> Option<usize> {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

        match self {
            Self::InMemory => file.read_at(buffer, offset).ok(),
            Self::OtherThread => None,
            Self::TryCache => {
                let buffers = &mut [io::IoSliceMut::new(buffer)];
                match preadv2(file, buffers, offset, ReadWriteFlags::NOWAIT) {
                    // Some kernels say 0 where they mean that nothing is cached.
                    Ok(0) | Err(Errno::AGAIN) => None,
                    Ok(length) => Some(length),
                    Err(_) => {
                        *self = match rustix::fs::fstatfs(file) {
                            Ok(system) if system.f_type == TMPFS_MAGIC => Self::InMemory,
                            _ => Self::OtherThread,
                        };
                        self.read_now(file, buffer, offset)
                    }
                }
            }
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn read_now(&mut self, _: &File, _: &mut [u8], _: u64) -> Option<usize> {
        None
    }
}

static POOL: Pool = Pool::new();

struct Pool {
    /// Last in, first out, so that the buffer most likely to be in the CPU's cache is used next.
    spare: Mutex<Vec<Vec<u8>>>,
    lent: AtomicUsize,
}

impl Pool {
    const fn new() -> Self {
        Self {
            spare: Mutex::new(Vec::new()),
            lent: AtomicUsize::new(0),
        }
    }

    fn lend(&'static self, wanted: u64) -> Buffer {
        let chunk = match self.lent.load(Relaxed) < limits::LENT_BYTES {
            true => limits::READ_CHUNK,
            false => limits::LEAN_READ_CHUNK,
        };
        // Hundreds of small files may be in flight; each takes only what it needs.
        let length = wanted.min(chunk as u64) as usize;
        self.lent.fetch_add(length, Relaxed);
        let reused = if length == limits::READ_CHUNK {
            self.spare().pop()
        } else {
            None
        };
        Buffer {
            pool: self,
            storage: reused.unwrap_or_else(|| vec![0; length]),
            length,
        }
    }

    fn take_back(&self, storage: Vec<u8>) {
        self.lent.fetch_sub(storage.len(), Relaxed);
        let mut spare = self.spare();
        if storage.len() == limits::READ_CHUNK && spare.len() < limits::POOLED_CHUNKS {
            spare.push(storage);
        }
    }

    fn spare(&self) -> MutexGuard<'_, Vec<Vec<u8>>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Goes back to the pool when the transport drops its last slice, once that is acknowledged.
struct Buffer {
    pool: &'static Pool,
    storage: Vec<u8>,
    length: usize,
}

impl Buffer {
    fn space(&mut self) -> &mut [u8] {
        &mut self.storage
    }

    /// Lends out the `length` bytes just read. A write updates a file's times before its content,
    /// so checking after the read catches every write that the read could have seen.
    fn seal(mut self, length: usize, file: &File, version: Version) -> io::Result<Bytes> {
        version.confirm(file)?;
        if length == 0 {
            return Err(super::changed());
        }
        self.length = length;
        Ok(Bytes::from_owner(self))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.storage[..self.length]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.take_back(std::mem::take(&mut self.storage));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use http_body_util::BodyExt;

    use super::*;

    const SIZE: usize = 2 * limits::READ_CHUNK + 7;

    fn body_of(path: &std::path::Path, strategy: Strategy) -> (Vec<u8>, FileBody) {
        let mut content = vec![0; SIZE];
        fastrand::Rng::with_seed(1).fill(&mut content);
        fs::write(path, &content).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let version = Version::of(&file.metadata().unwrap());
        let body = FileBody::new(file.into(), version, 3..SIZE as u64);
        (content.split_off(3), FileBody { strategy, ..body })
    }

    #[test]
    fn buffers_are_reused_and_shrink_while_too_many_are_out() {
        static POOL: Pool = Pool::new();
        POOL.lend(u64::MAX).space().fill(7);
        assert_eq!(POOL.lend(u64::MAX).space(), [7; limits::READ_CHUNK]);

        let held: Vec<_> = (0..limits::LENT_BYTES / limits::READ_CHUNK)
            .map(|_| POOL.lend(u64::MAX))
            .collect();
        assert_eq!(POOL.lend(u64::MAX).length, limits::LEAN_READ_CHUNK);
        drop(held);
        assert_eq!(POOL.spare().len(), limits::POOLED_CHUNKS);
        assert_eq!(POOL.lend(u64::MAX).length, limits::READ_CHUNK);
    }

    #[tokio::test]
    async fn every_strategy_reads_the_range_and_notices_a_write() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        for strategy in [
            Strategy::TryCache,
            Strategy::InMemory,
            Strategy::OtherThread,
        ] {
            let (content, body) = body_of(&path, strategy);
            assert!(body.collect().await.unwrap().to_bytes() == content);

            let (_, mut body) = body_of(&path, strategy);
            body.frame().await.unwrap().unwrap();
            body.file.write_all_at(b"new", 0).unwrap();
            assert!(body.frame().await.unwrap().is_err());
        }
    }

    #[tokio::test]
    async fn a_file_that_is_replaced_whole_is_still_sent_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (path, next) = (folder.path().join("file"), folder.path().join("next"));
        let (content, body) = body_of(&path, Strategy::TryCache);
        fs::write(&next, "next").unwrap();
        fs::rename(&next, &path).unwrap();
        assert!(body.collect().await.unwrap().to_bytes() == content);
    }
}
