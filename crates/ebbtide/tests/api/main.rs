//! The tokio API, over real loopback sockets.

mod allocations;
mod cancellation;
mod closing;
mod datagrams;
#[cfg(all(feature = "ebpf", target_os = "linux"))]
mod ebpf;
mod events;
#[cfg(feature = "extension")]
mod extensions;
mod faulty;
mod handshake;
mod migration;
mod multipath;
mod openssl;
#[cfg(all(feature = "platform-verifier", target_os = "linux"))]
mod platform;
mod psp;
mod runtime;
mod shards;
mod sockets;
mod streams;
mod support;
mod tcpls;
mod traits;
mod transfer;
