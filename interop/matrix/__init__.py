"""Runs Ebbtide against other QUIC stacks. See docs/interop.md."""
