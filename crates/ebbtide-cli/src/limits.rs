//! Every bound of the tool, each with its reason and a test that reaches it.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

// Connecting and retrying.

/// A server that has not answered by now is more likely absent than slow.
/// Test: `a_server_that_never_answers_is_given_up_within_ten_seconds`.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a transfer goes on trying without progress: enough for a server to reboot.
/// Test: `a_stall_ends_a_transfer_after_ten_minutes_or_later_if_a_disk_is_at_work`.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(600);
/// Silence after which a client gives a connection up and makes another. Resuming is cheap, and a
/// server that was killed says nothing.
/// Test: `a_silent_connection_is_replaced_within_one_to_ten_seconds`.
pub(crate) const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The least that a short `--timeout` cuts the above to: a few round trips of a slow path.
/// Test: `a_silent_connection_is_replaced_within_one_to_ten_seconds`.
pub(crate) const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The largest eBPF object that TCPLS carries.
/// Test: `a_flag_that_names_a_huge_file_is_refused`.
pub(crate) const PROGRAM_BYTES: u64 = 250 * KIB as u64;
/// The first pause between attempts, which then doubles.
/// Test: `pauses_double_up_to_two_seconds`.
pub(crate) const MIN_BACKOFF: Duration = Duration::from_millis(50);
/// The longest pause between attempts, and so the longest that a server's return goes unnoticed.
/// Test: `pauses_double_up_to_two_seconds`.
pub(crate) const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Attempts at a request that a reachable server keeps breaking off, and fresh starts of a file
/// that keeps changing. Waiting cures neither.
/// Test: `only_a_transfer_that_gets_nowhere_is_given_up`.
pub(crate) const ATTEMPTS: u32 = 5;
/// Refusals that a first connection takes. If half of a balancer's servers refuse, one client in
/// 100,000 meets no other.
/// Test: `a_full_server_refuses_and_says_so`.
pub(crate) const REFUSALS: u32 = 16;
/// Paths of one connection: as many as a server allows by default.
/// Test: `unusable_paths_are_refused_with_their_reason`.
pub(crate) const PATHS: usize = 8;
/// More than an honest chain of redirects has.
/// Test: `a_server_without_http3_is_reached_over_tcp_through_its_redirects`.
pub(crate) const REDIRECTS: usize = 10;
/// Servers of one run beyond which no redirect leads to another, since each keeps a connection.
/// Test: `redirects_lead_to_only_so_many_servers`.
pub(crate) const SERVERS: usize = 256;
/// Bytes per second at which even a slow server hashes or syncs a file; that wait is no stall.
/// Test: `a_stall_ends_a_transfer_after_ten_minutes_or_later_if_a_disk_is_at_work`.
pub(crate) const SLOW_DISK_RATE: u64 = 10 * MIB as u64;
/// How long saying goodbye may delay the exit.
/// Test: `only_the_start_of_a_refusals_reason_is_read_and_only_if_it_is_prompt`.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

// Many files at once.

/// The bytes that the files in flight may add up to. Many small files then share each round trip,
/// while a few large ones are enough to fill the path.
/// Test: `the_larger_the_jobs_the_fewer_run_at_once`.
pub(crate) const BYTES_IN_FLIGHT: u64 = 32 * MIB as u64;
/// The most files in flight, where the process may open that many.
/// Test: `the_larger_the_jobs_the_fewer_run_at_once`.
pub(crate) const FILES_IN_FLIGHT: u64 = 512;
/// The most that one file counts toward [`BYTES_IN_FLIGHT`], and so what one of unknown size does.
/// Test: `the_larger_the_jobs_the_fewer_run_at_once`.
pub(crate) const LARGE_FILE: u64 = 4 * MIB as u64;
/// What a request for a listing counts toward [`BYTES_IN_FLIGHT`].
/// Test: `the_larger_the_jobs_the_fewer_run_at_once`.
pub(crate) const LISTING_WEIGHT: u64 = 256 * KIB as u64;
/// Room for the listing of a folder with a million entries.
/// Tests: `a_large_listing_is_fetched_again_by_itself_and_an_endless_one_is_refused`,
/// `a_million_ordinary_entries_fit_in_one_listing_and_in_the_budget`.
pub(crate) const LISTING_BYTES: usize = 100 * MIB;
/// Larger listings are fetched one at a time, so that the others stay within [`BYTES_IN_FLIGHT`].
/// Test: `a_large_listing_is_fetched_again_by_itself_and_an_endless_one_is_refused`.
pub(crate) const SHARED_LISTING_BYTES: usize = LISTING_WEIGHT as usize;
/// Stops a server that invents folders inside folders without end.
/// Test: `folders_inside_folders_come_to_an_end`.
pub(crate) const TREE_DEPTH: usize = 256;
/// Stops a server that invents entries without end, since each is remembered for the report.
/// It is room for about 1.2 million ordinary ones.
/// Tests: `long_paths_fill_the_budget_of_a_tree_before_any_file_is_fetched`,
/// `a_servers_words_in_errors_count_toward_the_size_of_a_tree`,
/// `a_million_ordinary_entries_fit_in_one_listing_and_in_the_budget`.
pub(crate) const TREE_BYTES: usize = 640 * MIB;
/// What remembering an entry costs, besides its text.
/// Tests: `the_shortest_entries_take_no_more_than_is_allowed_for`,
/// `a_listing_of_too_many_entries_is_refused_before_it_is_parsed`.
pub(crate) const ENTRY_BYTES: usize = 256;
/// HTTP/1.1 carries one request at a time; browsers open this many connections.
/// Test: `http_1_takes_six_connections_and_twenty_failures_are_shown`.
pub(crate) const HTTP1_CONNECTIONS: usize = 6;
/// What is read of an error response, for the reason in it.
/// Test: `only_the_start_of_a_refusals_reason_is_read_and_only_if_it_is_prompt`.
pub(crate) const REASON_BYTES: usize = 200;
/// Failures beyond these appear only in the JSON report, lest they scroll the summary away.
/// Test: `http_1_takes_six_connections_and_twenty_failures_are_shown`.
pub(crate) const FAILURES_SHOWN: usize = 20;

// Files.

/// One read of a file being sent: small enough to stay in the CPU's cache until it is encrypted.
/// Test: `buffers_are_reused_and_shrink_while_too_many_are_out`.
pub(crate) const READ_CHUNK: usize = 128 * KIB;
/// Read buffers kept for reuse; a fresh one must be zeroed and faulted in.
/// Test: `buffers_are_reused_and_shrink_while_too_many_are_out`.
pub(crate) const POOLED_CHUNKS: usize = 128;
/// Every response holds a chunk while its client is not reading. Beyond this many bytes in all,
/// reads shrink to [`LEAN_READ_CHUNK`].
/// Test: `buffers_are_reused_and_shrink_while_too_many_are_out`.
pub(crate) const LENT_BYTES: usize = 256 * MIB;
/// Keeps a connection's [`REQUESTS_PER_CONNECTION`] stalled responses within a few megabytes.
/// Test: `buffers_are_reused_and_shrink_while_too_many_are_out`.
pub(crate) const LEAN_READ_CHUNK: usize = 8 * KIB;
/// Received bytes that may wait for the disk, per file. Flow control holds back the rest.
/// Test: `order_holds_while_a_pipe_fills_and_empties`.
pub(crate) const WRITE_QUEUE: usize = MIB;
/// The least that a chunk counts toward [`WRITE_QUEUE`], since each keeps a receive block alive.
/// Test: `tiny_chunks_fill_the_queue_long_before_their_bytes_would`.
pub(crate) const LEAST_QUEUED_CHUNK: usize = 4 * KIB;
/// The longest file name on common file systems.
/// Test: `ten_thousand_files_round_trip_exactly_without_a_round_trip_each`.
pub(crate) const NAME_BYTES: usize = 255;
/// The longest name taken from a peer, whose file system may count characters instead.
/// Test: `no_listing_makes_get_write_outside_its_target`.
pub(crate) const PEER_NAME_BYTES: usize = 4 * NAME_BYTES;
/// Far beyond any bundle of certificates or tokens; catches a flag that names the wrong file.
/// Test: `a_flag_that_names_a_huge_file_is_refused`.
pub(crate) const CREDENTIAL_FILE_BYTES: u64 = 16 * MIB as u64;
/// Keeps a token well inside every server's limit on header fields.
/// Test: `a_token_is_short_enough_for_any_server`.
pub(crate) const TOKEN_BYTES: usize = 4 * KIB;

// Serving.

/// Requests per connection: room for [`FILES_IN_FLIGHT`] while credit for more is on its way.
/// Tests: `a_connection_has_only_so_many_requests_or_tunnels`, `http_2_announces_its_limits`.
pub(crate) const REQUESTS_PER_CONNECTION: u32 = 1024;
/// A listing stays in memory until its client has read it. Beyond this many bytes in all, those
/// above [`LEAN_READ_CHUNK`] are refused for the time being.
/// Test: `unread_listings_hold_up_only_large_ones_and_only_until_they_are_dropped`.
pub(crate) const UNREAD_LISTING_BYTES: usize = 256 * MIB;
/// Open TCP connections. Later ones displace those that have shown no credentials, or else wait.
/// Test: `a_newcomer_displaces_the_oldest_stranger_and_nobody_else`.
pub(crate) const TCP_CONNECTIONS: usize = 1024;
/// A TCP connection with no new request for this long is closed once its responses are done.
/// Test: `a_connection_is_idle_a_minute_after_its_last_request`.
pub(crate) const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// HTTP/2's windows do not grow by themselves; this one fills 1 Gbit/s at 100 ms.
/// Test: `http_2_announces_its_limits`.
pub(crate) const HTTP2_WINDOW: u32 = 16 * MIB as u32;
/// Keys in a `--ticket-key` file, each of which is tried on a ticket. A rotation needs three.
/// Test: `unusable_operating_flags_say_why`.
pub(crate) const TICKET_KEYS: usize = 8;
/// Open connections to the metrics port; further ones are closed at once.
/// Test: `the_metrics_port_takes_few_connections_at_once`.
pub(crate) const METRICS_CONNECTIONS: usize = 16;
/// How long requests under way may take to finish after SIGINT or SIGTERM.
/// Test: `a_client_that_never_reads_cannot_keep_a_server_from_stopping`.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Files hashed at once, so that requests for digests cannot take every disk thread.
/// Test: `few_files_are_hashed_at_once_and_few_digests_are_kept`.
pub(crate) const CONCURRENT_DIGESTS: usize = 4;
/// Digests remembered, so that a client that resumes often has its file hashed once.
/// Test: `few_files_are_hashed_at_once_and_few_digests_are_kept`.
pub(crate) const CACHED_DIGESTS: usize = 1024;
/// An upload that is silent for this long gives its file up; what arrived is kept.
/// Test: `a_silent_upload_is_given_up_after_two_minutes`.
pub(crate) const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a new upload waits for the one that it displaces to leave the disk.
/// Test: `an_upload_waits_only_so_long_for_another_to_let_go`.
pub(crate) const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);

// Tunnels.

/// How long the streams of a silent connection wait for it: enough to change networks.
/// Test: `a_tunnels_connection_outlasts_a_minute_of_silence_and_no_more`.
pub(crate) const TUNNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a local connection waits for its tunnel: an outage's start, a redial and the target.
/// Test: `a_tunnel_that_does_not_open_is_given_up`.
pub(crate) const TUNNEL_PATIENCE: Duration = Duration::from_secs(30);
/// Streams of one connection, and so the open connections of one forwarded port.
/// Tests: `a_connection_has_only_so_many_requests_or_tunnels`,
/// `a_thousand_connections_work_at_once_beside_a_stalled_one`.
pub(crate) const TUNNELS_PER_CONNECTION: u32 = 4096;
/// Tunnels of one server, most of which hold a socket.
/// Test: `a_full_server_refuses_a_tunnel_until_another_has_ended`.
pub(crate) const TUNNELS: usize = 16 * 1024;
/// How long a datagram may wait to be sent, besides one round trip for the window to open.
/// Test: `packets_that_would_wait_long_are_dropped_and_counted`.
pub(crate) const QUEUE_DELAY: Duration = Duration::from_millis(50);
/// Unsent datagrams of one connection: the largest burst of a TCP sender with Linux's defaults.
/// Tests: `unsent_datagrams_beyond_four_mebibytes_are_dropped`, `what_is_held_is_bounded`.
pub(crate) const DATAGRAM_QUEUE_BYTES: usize = 4 * MIB;
/// Unsent capsules of one tunnel: a few of the largest.
/// Test: `stale_datagrams_and_a_burst_of_large_ones_are_dropped_and_counted`.
pub(crate) const CAPSULE_QUEUE_BYTES: usize = 256 * KIB;
/// How far one path may get ahead of another before order is given up.
/// Test: `no_gap_holds_back_many_payloads_or_for_long`.
pub(crate) const REORDERED_PACKETS: u16 = 4096;
/// For how long it may.
/// Test: `no_gap_holds_back_many_payloads_or_for_long`.
pub(crate) const REORDERING_WAIT: Duration = Duration::from_millis(100);
/// The largest UDP payload (RFC 9298, section 5).
/// Test: `udp_of_any_size_is_echoed_to_its_own_sender`.
pub(crate) const UDP_PAYLOAD: usize = 65_527;
/// Senders that one forwarded UDP port tracks.
/// Test: `the_sender_that_has_been_silent_longest_makes_way`.
pub(crate) const UDP_FLOWS: usize = 512;
/// What one forwarded UDP port holds while tunnels open.
/// Test: `a_port_holds_a_mebibyte_while_its_tunnels_open`.
pub(crate) const UDP_QUEUE_BYTES: usize = MIB;
/// For how long it does: a long round trip.
/// Test: `stale_datagrams_and_a_burst_of_large_ones_are_dropped_and_counted`.
pub(crate) const UDP_WAIT: Duration = Duration::from_secs(1);
/// A silent sender keeps its tunnel as long as it would a NAT's mapping (RFC 4787, section 4.3).
/// Test: `a_silent_sender_loses_its_tunnel`.
pub(crate) const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The least time between two warnings with the same text.
/// Test: `a_warning_is_repeated_only_after_a_pause`.
pub(crate) const REPEATED_WARNING: Duration = Duration::from_secs(10);
/// Addresses that one subnet remembers, and so its clients.
/// Test: `a_vast_subnet_has_a_bounded_number_of_leases`.
pub(crate) const VPN_LEASES: usize = 4096;
/// How long the address of a client that vanished is kept from others.
/// Tests: `a_client_keeps_its_addresses_across_a_reconnection`,
/// `an_address_is_kept_for_its_holder_and_then_for_its_credential`.
pub(crate) const VPN_LEASE_HOLD: Duration = Duration::from_secs(600);
/// Addresses in one capsule. A client has one of each IP version.
/// Test: `each_rule_of_the_format_is_checked`.
pub(crate) const VPN_ADDRESSES: usize = 16;
/// Ranges in one advertisement, and networks that a client takes from it.
/// Test: `a_client_takes_only_so_many_ranges_and_routes`.
pub(crate) const VPN_RANGES: usize = 1024;
/// Batches of PSP packets that wait for one tunnel: twice what its socket delivers in a turn.
/// Test: `psp_packets_that_nobody_takes_are_dropped_and_counted`.
pub(crate) const PSP_BATCHES: usize = 64;
/// Keys of a peer that are remembered, so that none is used twice by mistake.
/// Test: `a_peers_latest_psp_keys_cannot_be_used_again`.
pub(crate) const PSP_PAST_KEYS: usize = 64;
/// ICMP errors about one peer's packets; Linux allows itself as many.
/// Test: `a_flood_gets_a_bounded_number_of_errors`.
pub(crate) const ICMP_PER_SECOND: u32 = 1000;
