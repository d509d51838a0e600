//! Sandboxed WebAssembly plugins for Ebbtide connections.
