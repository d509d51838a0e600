//! Key exchanges, signatures and ciphers, over QUIC and TCPLS alike.
//!
//! With `--all-features`, the same tests cover the experimental and the insecure ones.

mod ciphers;
mod key_exchanges;
mod large;
#[allow(dead_code, reason = "shared with the TCPLS tests")]
#[path = "../tcpls/net.rs"]
mod net;
mod signatures;
mod support;
#[allow(dead_code, reason = "shared with the TCPLS tests")]
#[path = "../tcpls/traffic.rs"]
mod traffic;
