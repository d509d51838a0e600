//! An eBPF congestion controller, registered with the kernel.

pub(super) enum Program {}

impl Program {
    pub(super) fn register(_: &[u8]) -> Result<Self, String> {
        Err("this build has no eBPF support".into())
    }

    pub(super) fn name(&self) -> &str {
        match *self {}
    }
}
