//! Every bound, with its reason and a test that reaches it.

use std::time::Duration;

/// Holds the largest cookie jars and tokens in use, at 16 MiB for a connection's 256 requests.
/// Tests: `a_long_header_section_is_refused_on_its_declared_length`,
/// `a_short_section_that_decodes_to_megabytes_is_refused`,
/// `a_client_sends_large_fields_up_to_the_limit_of_the_server`.
pub(crate) const DEFAULT_FIELD_SECTION_SIZE: u32 = 64 * 1024;

/// HPACK's default, which holds the fields that a browser repeats.
/// Test: `a_peer_cannot_enlarge_our_table`.
pub(crate) const DEFAULT_QPACK_CAPACITY: u32 = 4096;

/// The encoder searches its table in order, so it uses no more than this of a larger one.
/// Test: `the_encoder_uses_only_part_of_a_vast_table`.
pub(crate) const QPACK_ENCODER_CAPACITY: u32 = 16 * 1024;

/// Lets a whole page of requests use the table in the round trip that fills it.
/// Test: `only_a_hundred_requests_may_wait_for_table_entries`.
pub(crate) const DEFAULT_QPACK_BLOCKED_STREAMS: u16 = 100;

/// Sections tracked for a peer that withholds acknowledgments. Later ones avoid the table.
/// Test: `sections_that_will_not_be_acknowledged_avoid_the_table`.
pub(crate) const QPACK_UNACKNOWLEDGED_SECTIONS: usize = 512;

/// Cancelled streams remembered, in case their response is encoded before STOP_SENDING is seen.
/// Test: `only_the_latest_cancellations_are_remembered`.
pub(crate) const QPACK_CANCELLED_STREAMS: usize = 64;

/// Ends streams that never deliver a request, which would otherwise hold up a shutdown.
/// Test: `a_request_that_never_arrives_is_rejected`.
pub(crate) const DEFAULT_HEADER_TIMEOUT: Duration = Duration::from_secs(30);

/// Real SETTINGS and PRIORITY_UPDATE frames are tens of bytes.
/// Test: `a_bad_unidirectional_stream_closes_the_connection`.
pub(crate) const CONTROL_FRAME: u64 = 4096;

/// Bytes queued for a control or QPACK stream that the peer does not read: thousands of requests.
/// Tests: `a_peer_that_never_reads_its_feedback_is_cut_off`,
/// `thousands_of_requests_queue_for_a_few_streams`.
pub(crate) const CRITICAL_BACKLOG: usize = 64 * 1024;

/// Priority updates kept for requests that have not arrived; the default stream limit.
/// Test: `a_flood_of_early_priorities_keeps_those_of_the_next_requests`.
pub(crate) const EARLY_PRIORITIES: usize = 256;

/// Servers send a 100 and a few 103s. An endless run would keep a request from ever ending.
/// Test: `a_client_limits_responses_too`.
pub(crate) const INTERIM_RESPONSES: usize = 32;

/// The largest IP packet, with room for what a tunnel puts before it.
/// Test: `oversized_capsules_are_skipped_and_a_truncated_one_is_malformed`.
pub(crate) const CAPSULE: u64 = 64 * 1024 + 64;

/// Datagrams waiting on one tunnel, so that a stalled reader leaves room for the others.
/// Test: `a_tunnel_that_is_not_read_drops_datagrams_and_holds_up_no_other`.
pub(crate) const TUNNEL_DATAGRAMS: usize = 1024;

/// Bytes of datagrams waiting on all the tunnels of a connection.
/// Test: `unread_tunnels_share_one_budget_and_reading_them_returns_it`.
pub(crate) const CONNECTION_DATAGRAM_BYTES: usize = 8 * 1024 * 1024;

/// Copied by one `AsyncWrite` call, which bounds what a tunnel holds outside flow control.
/// Test: `one_write_copies_only_a_little`.
pub(crate) const TUNNEL_WRITE: usize = 64 * 1024;

/// The peer's acknowledgments set the round-trip time, so they must not set this wait freely.
/// Test: `a_peer_that_fakes_a_long_round_trip_cannot_put_off_a_shutdown`.
pub(crate) const GOAWAY_WAIT: Duration = Duration::from_secs(2);

/// For the last bytes written to be acknowledged, on the slowest link. A peer that has gone
/// silent meets the idle timeout long before.
/// Test: `a_client_that_never_reads_its_response_cannot_put_off_a_shutdown_for_ever`.
pub(crate) const FINAL_DELIVERY: Duration = Duration::from_secs(600);

/// Enough to get past a restart, without hammering a server that refuses everything.
/// Test: `the_pool_retries_a_rejected_request_only_if_it_still_has_the_body`.
pub(crate) const REQUEST_ATTEMPTS: usize = 3;

/// Addresses tried for one name.
/// Test: `few_of_a_names_many_addresses_are_tried_but_both_families_are`.
pub(crate) const CONNECT_ADDRESSES: usize = 8;
