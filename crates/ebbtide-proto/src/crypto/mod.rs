//! The one place that knows rustls and the cipher libraries.
//!
//! rustls runs the handshake. Packet keys are derived here from the secrets that it logs, because
//! its own QUIC keys decrypt only in place, give five bytes of mask, and fix their version early.

pub(crate) mod aead;
pub(crate) mod channel;
pub(crate) mod compression;
pub(crate) mod exporter;
pub(crate) mod failure;
pub(crate) mod groups;
pub(crate) mod hello;
#[cfg(feature = "insecure-null-cipher")]
pub(crate) mod insecure;
pub(crate) mod key_update;
pub(crate) mod keys;
pub(crate) mod mask;
pub(crate) mod provider;
pub(crate) mod psp;
pub(crate) mod quic_lb;
pub(crate) mod resumption;
pub(crate) mod shared_keys;
pub(crate) mod tls;
pub(crate) mod token;
pub(crate) mod workload;

#[cfg(test)]
mod vectors;

pub(crate) fn fill_random(bytes: &mut [u8]) {
    aws_lc_rs::rand::fill(bytes).expect("the system's random number generator works");
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill_random(&mut bytes);
    bytes
}

pub(crate) fn constant_time_eq(a: &[u8], b: &[u8]) -> bool {
    aws_lc_rs::constant_time::verify_slices_are_equal(a, b).is_ok()
}
