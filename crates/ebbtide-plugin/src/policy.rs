//! What this end allows a plugin to ask for.

use ebbtide_proto::extension::Field;

use crate::limits::MEMORY_BYTES;
use crate::{LoadError, Manifest, Permission};

/// The limits that a plugin's manifest must keep. The default allows every field and operation,
/// and grants no [`Permission`].
///
/// ```
/// use ebbtide_plugin::extension::Field;
/// use ebbtide_plugin::{Manifest, Policy, shipped};
///
/// let mut policy = Policy::default();
/// policy.deny_write(Field::CongestionWindow);
/// assert!(policy.check(&Manifest::of(shipped::MONITOR)?).is_ok());
/// assert!(policy.check(&Manifest::of(shipped::CONGESTION)?).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct Policy {
    granted: Vec<Permission>,
    unreadable: Vec<Field>,
    unwritable: Vec<Field>,
    denied_operations: Vec<String>,
    max_fuel: u64,
    max_memory: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            granted: Vec::new(),
            unreadable: Vec::new(),
            unwritable: Vec::new(),
            denied_operations: Vec::new(),
            max_fuel: 1_000_000,
            max_memory: 4 << 20,
        }
    }
}

impl Policy {
    /// Grants a permission.
    pub fn grant(&mut self, permission: Permission) -> &mut Self {
        self.granted.push(permission);
        self
    }

    /// Refuses plugins that read this field.
    pub fn deny_read(&mut self, field: Field) -> &mut Self {
        self.unreadable.push(field);
        self
    }

    /// Refuses plugins that write this field.
    pub fn deny_write(&mut self, field: Field) -> &mut Self {
        self.unwritable.push(field);
        self
    }

    /// Refuses plugins that hook or call the operation of this name, such as `spin_bit`.
    pub fn deny_operation(&mut self, name: &str) -> &mut Self {
        self.denied_operations.push(name.into());
        self
    }

    /// The most fuel for one call; a million by default, which lasts about a millisecond.
    pub fn max_fuel(&mut self, fuel: u64) -> &mut Self {
        self.max_fuel = fuel;
        self
    }

    /// The most memory for one instance, up to 16 MiB; 4 MiB by default.
    pub fn max_memory(&mut self, bytes: u64) -> &mut Self {
        self.max_memory = bytes.min(MEMORY_BYTES);
        self
    }

    /// Fails with the first thing that the manifest asks for and may not have.
    pub fn check(&self, manifest: &Manifest) -> Result<(), LoadError> {
        let refuse = |what: String| Err(LoadError::Refused(what));
        let hooked = manifest.hooks.iter().map(|hook| hook.operation.name());
        let mut operations = hooked.chain(manifest.calls.iter().map(String::as_str));
        let mut permissions = manifest.permissions.iter();
        if let Some(permission) = permissions.find(|one| !self.granted.contains(one)) {
            refuse(format!("the permission {permission}"))
        } else if let Some(field) = manifest.reads.iter().find(|f| self.unreadable.contains(f)) {
            refuse(format!("to read {field}"))
        } else if let Some(field) = manifest.writes.iter().find(|f| self.unwritable.contains(f)) {
            refuse(format!("to write {field}"))
        } else if let Some(name) =
            operations.find(|n| self.denied_operations.iter().any(|d| d == n))
        {
            refuse(format!("the operation {name}"))
        } else if manifest.fuel > self.max_fuel {
            refuse(format!("more than {} fuel a call", self.max_fuel))
        } else if manifest.memory > self.max_memory {
            refuse(format!("more than {} bytes of memory", self.max_memory))
        } else {
            Ok(())
        }
    }
}
