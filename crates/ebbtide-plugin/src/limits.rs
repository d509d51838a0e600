//! Every bound on what a plugin can make us hold or do, each with its reason.

/// The largest plugin file. Compiling takes time and memory that no fuel meters.
pub const MAX_PLUGIN_BYTES: usize = 1 << 20;
/// The longest manifest.
pub(crate) const MANIFEST_BYTES: usize = 16 << 10;
/// Hooks of one plugin. Each is looked up for every connection.
pub(crate) const HOOKS: usize = 128;
/// Settings of one plugin, which reach it as arguments.
pub(crate) const SETTINGS: usize = 16;
/// The most memory that a policy can allow, and the address space that a large instance reserves.
pub(crate) const MEMORY_BYTES: u64 = 16 << 20;
/// Memory that starts no larger is quicker to allocate and clear than to map.
pub(crate) const HEAP_MEMORY_BYTES: u64 = 256 << 10;
/// Entries of a module's one table.
pub(crate) const TABLE_ELEMENTS: usize = 1024;
/// The native stack that one call may use. Plugins that call each other add up, so with
/// [`CALL_DEPTH`] this must stay well within a thread's 2 MiB.
pub(crate) const STACK_BYTES: usize = 64 << 10;
/// Plugins that may be running at once on one thread, each called by the one before.
pub(crate) const CALL_DEPTH: usize = 8;
/// The output of one call, and one message: no packet is larger.
pub(crate) const OUTPUT_BYTES: usize = 64 << 10;
/// Live instances of one host. A large one takes three mappings, of the 65,530 that Linux allows a process.
pub(crate) const INSTANCES: usize = 16_384;
/// Compiled modules that a host keeps although no plugin uses them.
pub(crate) const CACHED_MODULES: usize = 64;

/// The fuel of one call, unless the manifest says otherwise. It lasts about 100 µs.
pub(crate) const DEFAULT_FUEL: u64 = 100_000;
/// What a host function costs, besides a unit for each [`BYTES_PER_FUEL`] that it handles.
pub(crate) const IMPORT_FUEL: u64 = 16;
pub(crate) const BYTES_PER_FUEL: u64 = 16;
/// What a message costs, since the application has work to do for each.
pub(crate) const MESSAGE_FUEL: u64 = 2000;
/// An instance earns this for each call that the connection or the application makes, and the next
/// for each millisecond. So its work follows the traffic, and timers alone get it a tenth of a core.
pub(crate) const FUEL_PER_CALL: u64 = 32_000;
pub(crate) const FUEL_PER_MILLISECOND: u64 = 100_000;
/// Frames are the plugin's own doing, so each earns only once it has been written: this, and the next
/// for each byte. That also pays for hearing of its fate.
pub(crate) const FUEL_PER_FRAME: u64 = 4000;
pub(crate) const FUEL_PER_FRAME_BYTE: u64 = 32;
/// It can save up for this many calls that use all their fuel.
pub(crate) const SAVED_CALLS: u64 = 16;
