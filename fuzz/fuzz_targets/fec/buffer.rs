//! Stands in for the plugin's allocator, which grows a WebAssembly memory and never frees.

use std::ops::{Deref, DerefMut};

pub(crate) struct Buffer<const N: usize>(Option<Box<[u8; N]>>);

impl<const N: usize> Buffer<N> {
    pub(crate) const NEW: Self = Self(None);
}

impl<const N: usize> Deref for Buffer<N> {
    type Target = [u8; N];

    fn deref(&self) -> &[u8; N] {
        self.0.as_deref().unwrap_or(const { &[0; N] })
    }
}

impl<const N: usize> DerefMut for Buffer<N> {
    fn deref_mut(&mut self) -> &mut [u8; N] {
        self.0.get_or_insert_with(|| Box::new([0; N]))
    }
}
