//! Every bound of the repository, the validator and their clients, each with its reason and a test.

use std::time::Duration;

const MIB: usize = 1 << 20;

/// A plugin's source, which includes its copy of the SDK.
/// Tests: `neither_a_publisher_nor_a_validator_takes_too_much_source`,
/// `a_release_is_refused_if_it_is_too_large_or_there_is_no_room`.
pub(super) const SOURCE_BYTES: usize = MIB;
/// Files in it.
/// Test: `neither_a_publisher_nor_a_validator_takes_too_much_source`.
pub(super) const SOURCE_FILES: usize = 256;
/// Names in the path of one, which bounds the folders of a rebuild.
/// Test: `paths_stay_inside_the_folder`.
pub(super) const SOURCE_DEPTH: usize = 8;
/// The largest request: a plugin and its source, in base64.
/// Tests: `a_long_request_is_refused`,
/// `a_release_is_refused_if_it_is_too_large_or_there_is_no_room`.
pub(super) const REQUEST_BYTES: usize = 4 * MIB;
/// The largest response: a full leaf of plugins in base64, or a page of the largest records.
/// Test: `a_client_refuses_a_long_response`.
pub(super) const RESPONSE_BYTES: usize = 8 * MIB;
/// One entry in a log. A verdict on a plugin with many entry points is the largest.
/// Test: `an_open_repository_takes_few_validators_and_short_entries_and_answers_in_pages`.
pub(super) const ENTRY_BYTES: usize = 64 * 1024;
/// The reason in a verdict, which may quote a compiler.
/// Test: `a_long_reason_is_cut_between_characters`.
pub(super) const REASON_CHARS: usize = 1000;
/// Records in one response.
/// Test: `an_open_repository_takes_few_validators_and_short_entries_and_answers_in_pages`.
pub(super) const PAGE_RECORDS: usize = 100;
/// Disowned bindings in a service's news, each owner's latest first: as many as a peer's cache keeps.
/// Test: `one_owners_denials_push_no_other_out_of_the_news`.
pub(super) const NEWS_DENIALS: usize = 256;

/// Requests with a body that a service reads at once. Others wait their turn.
/// Test: `uploads_that_never_come_hold_others_up_for_half_a_minute`.
pub(super) const CONCURRENT_UPLOADS: usize = 32;
/// Responses that a service holds for clients to read, in KiB. Beyond it, it answers 503.
/// Test: `responses_that_nobody_reads_make_a_service_busy_until_they_are_dropped`.
pub(super) const UNREAD_KIB: usize = 256 * 1024;
/// How long one request may take, connecting included.
/// Test: `uploads_that_never_come_hold_others_up_for_half_a_minute`.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A log is held in memory. This is decades of hourly roots from a handful of validators.
/// Test: `a_full_repository_refuses_developers_first`.
pub(super) const LOG_RECORDS: usize = 1_000_000;
/// Its size as JSON. That many of the largest entries would take 64 GB.
/// Test: `a_full_repository_refuses_developers_first`.
pub(super) const LOG_BYTES: u64 = 2 << 30;
/// Releases and denials, which anyone can make, may take only this much of it.
/// Test: `a_full_repository_refuses_developers_first`.
pub(super) const DEVELOPER_RECORDS: usize = 200_000;
/// The code and source that a repository stores.
/// Test: `a_full_repository_refuses_developers_first`.
pub(super) const STORED_BYTES: u64 = 16 << 30;
/// Validators of a repository that names none.
/// Test: `an_open_repository_takes_few_validators_and_short_entries_and_answers_in_pages`.
pub(super) const VALIDATORS: usize = 64;

/// What the other validators are given to answer once the formula is met, and what a client that
/// has finished gives all services.
/// Test: `stragglers_get_a_second_once_the_formula_is_met`.
pub(super) const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client that has finished stays for a plugin that is still on its way.
/// Test: `a_client_stays_only_so_long_for_a_plugin`.
pub(super) const LINGER_TIMEOUT: Duration = Duration::from_secs(20);

/// A rebuild's time: the shipped plugins take seconds.
/// Test: `a_build_is_held_to_its_time_space_and_memory`.
pub(super) const BUILD_TIMEOUT: Duration = Duration::from_secs(300);
/// Its scratch space, which is in memory.
/// Test: `a_build_is_held_to_its_time_space_and_memory`.
pub(super) const BUILD_DISK_BYTES: usize = 256 * MIB;
/// The address space of each of its processes.
/// Test: `a_build_is_held_to_its_time_space_and_memory`.
pub(super) const BUILD_MEMORY_BYTES: u64 = 4 << 30;
/// Its processes and threads.
/// Test: `a_build_has_only_so_many_processes`.
pub(super) const BUILD_TASKS: usize = 128;

/// The latest epochs for which an audit asks a validator itself: more than a cache remembers.
/// Test: `an_audit_asks_a_validator_only_for_its_latest_roots`.
pub(super) const AUDITED_ROOTS: usize = 64;
