//! Every bound of the repository, the validator and their clients, each with its reason.

use std::time::Duration;

const MIB: usize = 1 << 20;

/// A plugin's source, which includes its copy of the SDK.
pub(super) const SOURCE_BYTES: usize = MIB;
/// Files in it, and names in the path of one. Together they bound the folders of a rebuild.
pub(super) const SOURCE_FILES: usize = 256;
pub(super) const SOURCE_DEPTH: usize = 8;
/// The largest request: a plugin and its source, in base64.
pub(super) const REQUEST_BYTES: usize = 4 * MIB;
/// The largest response: a full leaf of plugins in base64, or a page of the largest records.
pub(super) const RESPONSE_BYTES: usize = 8 * MIB;
/// One entry in a log. A verdict on a plugin with many entry points is the largest.
pub(super) const ENTRY_BYTES: usize = 64 * 1024;
/// The reason in a verdict, which may quote a compiler.
pub(super) const REASON_CHARS: usize = 1000;
/// Records in one response.
pub(super) const PAGE_RECORDS: usize = 100;
/// Disowned bindings in a service's news, the latest first: as many as a peer's cache keeps.
pub(super) const NEWS_DENIALS: usize = 256;

/// Requests with a body that a service reads at once. Others wait their turn.
pub(super) const CONCURRENT_UPLOADS: usize = 32;
/// Responses that a service holds for clients to read, in KiB. Beyond it, it answers 503.
pub(super) const UNREAD_KIB: usize = 256 * 1024;
/// How long one request may take, connecting included.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A log is held in memory. This is decades of hourly roots from a handful of validators.
pub(super) const LOG_RECORDS: usize = 1_000_000;
/// Releases and denials, which anyone can make, may take only this much of it.
pub(super) const DEVELOPER_RECORDS: usize = 200_000;
/// The code and source that a repository stores.
pub(super) const STORED_BYTES: u64 = 16 << 30;
/// Validators of a repository that names none.
pub(super) const VALIDATORS: usize = 64;

/// The longest that a release, a root or a report goes unnoticed, however long an epoch is. A
/// server's proofs are out of date for no longer than this once a tree has changed.
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(60);
/// What the other validators are given to answer once the formula is met, and what a client that
/// has finished gives all services.
pub(super) const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client that has finished stays for a plugin that is still on its way.
pub(super) const LINGER_TIMEOUT: Duration = Duration::from_secs(20);
/// How often it looks.
pub(super) const LINGER_STEP: Duration = Duration::from_millis(5);

/// A rebuild's time: the shipped plugins take seconds.
pub(super) const BUILD_TIMEOUT: Duration = Duration::from_secs(300);
/// Its scratch space, which is in memory.
pub(super) const BUILD_DISK_BYTES: usize = 256 * MIB;
/// The address space of each of its processes.
pub(super) const BUILD_MEMORY_BYTES: u64 = 4 << 30;
/// Its processes and threads.
pub(super) const BUILD_TASKS: usize = 128;

/// How long a validator that has just started may read the log before it seals a tree that is due.
pub(super) const FIRST_EPOCH_DELAY: Duration = Duration::from_secs(5);
/// The latest epochs for which an audit asks a validator itself: more than a cache remembers.
pub(super) const AUDITED_ROOTS: usize = 64;
