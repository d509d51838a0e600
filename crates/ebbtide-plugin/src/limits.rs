//! Every bound on what a plugin can make us hold or do, each with its reason and a test.

/// The largest plugin file. Compiling takes time and memory that no fuel meters.
/// Test: `a_malformed_or_oversized_module_is_refused`.
pub const MAX_PLUGIN_BYTES: usize = 1 << 20;
/// The longest manifest.
/// Test: `a_manifest_is_bounded_in_every_way`.
pub(crate) const MANIFEST_BYTES: usize = 16 << 10;
/// Hooks of one plugin. Each is looked up for every connection.
/// Test: `a_manifest_is_bounded_in_every_way`.
pub(crate) const HOOKS: usize = 128;
/// Settings of one plugin, which reach it as arguments.
/// Test: `a_manifest_is_bounded_in_every_way`.
pub(crate) const SETTINGS: usize = 16;
/// The most memory that a policy can allow, and the address space that a large instance reserves.
/// Test: `no_policy_allows_more_than_16_mib`.
pub(crate) const MEMORY_BYTES: u64 = 16 << 20;
/// Entries of a module's one table.
/// Test: `a_module_must_keep_to_the_interface`.
pub(crate) const TABLE_ELEMENTS: usize = 1024;
/// The native stack that one call may use. Plugins that call each other add up, so with
/// [`CALL_DEPTH`] this must stay well within a thread's 2 MiB.
/// Test: `deep_recursion_overflows_only_its_own_stack`.
pub(crate) const STACK_BYTES: usize = 64 << 10;
/// Plugins that may be running at once on one thread, each called by the one before.
/// Test: `a_long_chain_of_calls_is_stopped_before_it_fills_the_stack`.
pub(crate) const CALL_DEPTH: usize = 8;
/// The output of one call, and one message: no packet is larger.
/// Test: `output_and_spare_room_are_bounded`.
pub(crate) const OUTPUT_BYTES: usize = 64 << 10;
/// Live instances of one host. A large one takes three mappings, of the 65,530 that Linux allows a process.
/// Test: `instances_are_bounded_and_freed_at_the_close`.
pub(crate) const INSTANCES: usize = 16_384;
/// Compiled modules that a host keeps although no plugin uses them.
/// Test: `a_full_cache_keeps_only_the_modules_in_use`.
pub(crate) const CACHED_MODULES: usize = 64;

/// The fuel of one call, unless the manifest says otherwise. It lasts about 100 µs.
/// Test: `an_endless_loop_runs_out_of_fuel`.
pub(crate) const DEFAULT_FUEL: u64 = 100_000;
/// What a host function costs.
/// Test: `host_functions_are_paid_for`.
pub(crate) const IMPORT_FUEL: u64 = 16;
/// It costs one more for this many bytes that it handles.
/// Test: `host_functions_are_paid_for`.
pub(crate) const BYTES_PER_FUEL: u64 = 16;
/// What a message costs, since the application has work to do for each.
/// Test: `host_functions_are_paid_for`.
pub(crate) const MESSAGE_FUEL: u64 = 2000;
/// An instance earns this for each call that the connection or the application makes, so that its
/// work follows the traffic.
/// Test: `savings_cover_a_burst_of_dear_calls_but_no_more`.
pub(crate) const FUEL_PER_CALL: u64 = 32_000;
/// What its timer earns, which gets it a tenth of a core.
/// Test: `a_timer_cannot_keep_a_core_busy`.
pub(crate) const FUEL_PER_MILLISECOND: u64 = 100_000;
/// Frames are the plugin's own doing, so each earns only once it has been written. That also pays
/// for hearing of its fate.
/// Test: `a_frame_pays_for_work_by_its_size`.
pub(crate) const FUEL_PER_FRAME: u64 = 4000;
/// What each byte of the frame adds to that.
/// Test: `a_frame_pays_for_work_by_its_size`.
pub(crate) const FUEL_PER_FRAME_BYTE: u64 = 32;
/// It can save up for this many calls that use all their fuel.
/// Test: `savings_cover_a_burst_of_dear_calls_but_no_more`.
pub(crate) const SAVED_CALLS: u64 = 16;
