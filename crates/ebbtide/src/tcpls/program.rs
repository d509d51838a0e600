//! An eBPF congestion controller, registered with the kernel for as long as it is held.

#[cfg(all(feature = "ebpf", target_os = "linux"))]
pub(super) use self::loaded::Program;

#[cfg(all(feature = "ebpf", target_os = "linux"))]
mod loaded {
    use std::hash::{BuildHasher, RandomState};

    use libbpf_rs::{
        ErrorKind, Link, MapCore, MapType, Object, ObjectBuilder, OpenObject, PrintLevel,
    };

    /// What an object must call its controller, in the kernel's field of 16 bytes.
    const PLACEHOLDER: &[u8; 16] = b"ebbtide\0\0\0\0\0\0\0\0\0";
    /// `BPF_F_LINK`: the registration ends with its descriptor, even if the process is killed.
    const LINKED: u32 = 1 << 13;

    pub(crate) struct Program {
        name: String,
        _registration: Link,
        _object: Object,
    }

    impl Program {
        pub(crate) fn register(code: &[u8]) -> Result<Self, String> {
            // By itself, libbpf writes to the application's stderr.
            libbpf_rs::set_print(Some((PrintLevel::Warn, |_, message| {
                tracing::debug!(message = ?message.trim_end());
            })));
            let mut object = ObjectBuilder::default()
                .open_memory(code)
                .map_err(explain)?;
            // All of a host's processes and namespaces share one list of controllers.
            let name = format!("ebbtide{:08x}", RandomState::new().hash_one(()) as u32);
            rename(&mut object, &name).ok_or(
                "the object must hold one controller, named \"ebbtide\", in the section .struct_ops.link",
            )?;
            let mut object = object.load().map_err(explain)?;
            let controller = object
                .maps_mut()
                .find(|map| map.map_type() == MapType::StructOps);
            let registration = controller
                .ok_or("the controller was not loaded")?
                .attach_struct_ops();
            Ok(Self {
                name,
                _registration: registration.map_err(explain)?,
                _object: object,
            })
        }

        pub(crate) fn name(&self) -> &str {
            &self.name
        }
    }

    fn rename(object: &mut OpenObject, name: &str) -> Option<()> {
        let mut controllers = object
            .maps_mut()
            .filter(|map| map.map_type() == MapType::StructOps);
        let mut controller = controllers
            .next()
            .filter(|map| map.map_flags() & LINKED != 0)?;
        let fields = controller
            .initial_value_mut()
            .filter(|_| controllers.next().is_none())?;
        let at = fields
            .windows(PLACEHOLDER.len())
            .position(|field| field == PLACEHOLDER)?;
        fields[at..][..name.len()].copy_from_slice(name.as_bytes());
        Some(())
    }

    fn explain(error: libbpf_rs::Error) -> String {
        match error.kind() {
            ErrorKind::PermissionDenied => {
                format!(
                    "loading it takes the privileges CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, and code that the kernel can verify: {error}"
                )
            }
            _ => format!("the kernel did not take the program: {error}"),
        }
    }
}

#[cfg(not(all(feature = "ebpf", target_os = "linux")))]
pub(super) enum Program {}

#[cfg(not(all(feature = "ebpf", target_os = "linux")))]
impl Program {
    pub(super) fn register(_: &[u8]) -> Result<Self, String> {
        Err("this build has no eBPF support".into())
    }

    pub(super) fn name(&self) -> &str {
        match *self {}
    }
}
