//! Warns, once, when the kernel drops datagrams because it granted a small receive buffer.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use socket2::SockRef;

/// Full batches between two looks at the kernel's counter.
const CHECK_INTERVAL: u32 = 64;

#[derive(Debug)]
pub(super) struct DropWatch {
    granted: usize,
    wanted: usize,
    watching: AtomicBool,
    full_batches: AtomicU32,
}

impl DropWatch {
    pub(super) fn new(granted: usize, wanted: usize) -> Self {
        Self {
            granted,
            wanted,
            watching: AtomicBool::new(granted < wanted),
            full_batches: AtomicU32::new(0),
        }
    }

    /// Called when the socket had a backlog. Returns whether it warned.
    pub(super) fn check(&self, socket: SockRef<'_>) -> bool {
        let due = self.watching.load(Relaxed)
            && self
                .full_batches
                .fetch_add(1, Relaxed)
                .is_multiple_of(CHECK_INTERVAL);
        let warns = due && dropped(socket) > 0;
        if warns {
            self.watching.store(false, Relaxed);
            tracing::warn!(
                "the kernel is dropping datagrams from a receive buffer of {} bytes; for more speed, \
                 set net.core.rmem_max to {} on the host",
                self.granted,
                self.wanted,
            );
        }
        warns
    }
}

#[cfg(target_os = "linux")]
fn dropped(socket: SockRef<'_>) -> u32 {
    use std::os::fd::AsRawFd;

    let mut counters = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut len = size_of_val(&counters) as libc::socklen_t;
    // SAFETY: the descriptor is open while `socket` is borrowed, and the kernel writes at most
    // `len` bytes, which is the size of `counters`. On failure they stay zero.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            counters.as_mut_ptr().cast(),
            &mut len,
        );
    }
    counters[libc::SK_MEMINFO_DROPS as usize]
}

#[cfg(not(target_os = "linux"))]
fn dropped(_: SockRef<'_>) -> u32 {
    0
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_small_buffer_draws_one_warning_and_only_on_real_drops() {
        let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        socket2::SockRef::from(&socket)
            .set_recv_buffer_size(4096)
            .unwrap();
        let watch = DropWatch::new(4096, 1 << 20);
        let warnings = |watch: &DropWatch| {
            (0..4 * CHECK_INTERVAL)
                .filter(|_| watch.check((&socket).into()))
                .count()
        };
        assert_eq!(warnings(&watch), 0);

        for _ in 0..100 {
            socket
                .send_to(&[0; 1200], socket.local_addr().unwrap())
                .await
                .unwrap();
        }
        assert_eq!(warnings(&watch), 1);
        assert_eq!(
            warnings(&DropWatch::new(1 << 20, 1 << 20)),
            0,
            "a full-size buffer needs no advice"
        );
    }
}
