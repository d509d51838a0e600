//! Memory that is taken when it is first written, so that an instance starts with one page.

use core::arch::wasm32::{memory_grow, memory_size};
use core::ops::{Deref, DerefMut};
use core::ptr::with_exposed_provenance_mut;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::wire::Aligned;

const PAGE: usize = 64 << 10;

/// `N` bytes that start as zeros. They are never given back.
pub struct Buffer<const N: usize>(Option<&'static mut [u8; N]>);

impl<const N: usize> Buffer<N> {
    pub const NEW: Self = Self(None);
}

impl<const N: usize> Deref for Buffer<N> {
    type Target = [u8; N];

    fn deref(&self) -> &[u8; N] {
        self.0.as_deref().unwrap_or(const { &[0; N] })
    }
}

impl<const N: usize> DerefMut for Buffer<N> {
    fn deref_mut(&mut self) -> &mut [u8; N] {
        // SAFETY: the bytes exist, and each is handed out once.
        let fresh = || unsafe { &mut *with_exposed_provenance_mut(allocate(N)) };
        self.0.get_or_insert_with(fresh)
    }
}

/// The address of `len` zeros.
#[cold]
fn allocate(len: usize) -> usize {
    unsafe extern "C" {
        /// The linker puts it after the stack and the statics.
        static __heap_base: u8;
    }
    static TAKEN: AtomicUsize = AtomicUsize::new(0);

    let align = |n: usize| n.next_multiple_of(align_of::<Aligned<()>>());
    let start = align((&raw const __heap_base).addr()) + TAKEN.fetch_add(align(len), Relaxed);
    if start + len > memory_size::<0>() * PAGE {
        assert!(memory_grow::<0>(len.div_ceil(PAGE)) != usize::MAX);
    }
    start
}
