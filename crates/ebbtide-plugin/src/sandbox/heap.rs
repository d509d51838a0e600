//! Plugin memory from the allocator, which is quicker to get than a mapping.
//!
//! wasmtime has such memory of its own, but only with signal-based traps off, and that also turns
//! off the Spectre guards on its bounds checks. A plugin shares its process with keys.

#![expect(unsafe_code, reason = "wasmtime takes a memory's bounds on trust")]

use std::sync::atomic::{AtomicPtr, Ordering};

use wasmtime::{LinearMemory, MemoryCreator, MemoryType};

/// For an engine that reserves no address space and has no guard pages, and so checks each access.
pub(super) struct Heap;

#[derive(Default)]
struct HeapMemory {
    pages: Vec<HostPage>,
    /// Of `pages`, and good for writing.
    base: AtomicPtr<u8>,
}

#[repr(align(4096))]
struct HostPage(#[expect(dead_code, reason = "it is used through `base`")] [u8; 4096]);

// SAFETY: each memory is new and zeroed, and none is made for code that relies on unmapped pages.
unsafe impl MemoryCreator for Heap {
    fn new_memory(
        &self,
        _: MemoryType,
        minimum: usize,
        _: Option<usize>,
        reserved: Option<usize>,
        guard: usize,
    ) -> Result<Box<dyn LinearMemory>, String> {
        if reserved.unwrap_or(0) > 0 || guard > 0 {
            return Err("the allocator gives no reservation and no guard".into());
        }
        let mut memory = HeapMemory::default();
        memory.grow_to(minimum).map_err(|error| error.to_string())?;
        Ok(Box::new(memory))
    }
}

// SAFETY: `base` is page-aligned and leads to `byte_size` bytes that start as zeros and that nothing
// else touches. They move only when they outgrow `byte_capacity`.
unsafe impl LinearMemory for HeapMemory {
    fn byte_size(&self) -> usize {
        self.pages.len() * size_of::<HostPage>()
    }

    fn byte_capacity(&self) -> usize {
        self.pages.capacity() * size_of::<HostPage>()
    }

    fn grow_to(&mut self, bytes: usize) -> wasmtime::Result<()> {
        let count = bytes.div_ceil(size_of::<HostPage>());
        let more = count.saturating_sub(self.pages.len());
        self.pages.try_reserve(more)?;
        self.pages.extend((0..more).map(|_| HostPage([0; _])));
        *self.base.get_mut() = self.pages.as_mut_ptr().cast();
        Ok(())
    }

    fn as_ptr(&self) -> *mut u8 {
        self.base.load(Ordering::Relaxed)
    }
}
