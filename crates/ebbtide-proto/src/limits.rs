//! Every bound on what a peer can make us hold or do, each with its reason and a test that
//! reaches it. `.ci/check-limits` checks that the tests exist.

use std::time::Duration;

/// The smallest datagram that every QUIC path carries (RFC 9000 §14).
/// Test: `a_path_starts_at_1200_and_probes_up_to_what_it_carries`.
pub(crate) const BASE_MTU: u16 = 1200;
/// The largest UDP payload (RFC 9000 §18.2).
/// Test: `the_largest_datagram_is_taken_but_none_is_sent_that_linux_would_refuse`.
pub(crate) const MAX_UDP_PAYLOAD: u16 = 65_527;
/// The largest datagram or GSO batch that we send: what Linux's loopback carries over IPv6.
/// Test: `the_largest_datagram_is_taken_but_none_is_sent_that_linux_would_refuse`.
pub(crate) const MAX_BATCH_BYTES: usize = 65_487;
/// Linux takes at most 64 segments in one GSO call.
/// Test: `a_batch_of_more_packets_than_linux_makes_is_taken_in_parts`.
pub(crate) const MAX_BATCH_PACKETS: usize = 64;
/// An unvalidated address gets at most this multiple of what it sent (RFC 9000 §8.1).
/// Test: `a_server_keeps_to_the_amplification_limit_and_the_client_probes_to_lift_it`.
pub(crate) const AMPLIFICATION_FACTOR: u64 = 3;

/// The longest first flight that a client pads to: an initial window (RFC 9002 §7.2).
/// Test: `padding_is_whole_datagrams_within_the_initial_window`.
pub(crate) const PADDED_FLIGHT_BYTES: u16 = 10 * BASE_MTU;
/// The body of a TLS handshake message, and so a certificate chain: the most that rustls takes.
/// Tests: `a_longer_chain_is_refused_in_so_many_words`,
/// `the_longest_chain_works_and_survives_loss`.
pub(crate) const TLS_MESSAGE_BYTES: usize = 0xffff;
/// The largest window in which a compressed chain is decoded. Its 256 KiB exceed any chain.
/// Test: `a_narrower_window_decodes_the_longest_chain_the_same`.
pub(crate) const BROTLI_WINDOW_BITS: u8 = 18;

/// Unread CRYPTO bytes in Initial packets, which anyone can forge. The largest post-quantum
/// hellos take about half of this.
/// Tests: `unread_handshake_data`, `the_largest_honest_handshakes_survive_a_bad_link`.
pub(crate) const INITIAL_CRYPTO_BUFFER: u64 = 32 << 10;
/// Unread CRYPTO bytes at later levels: TLS's largest message, and as much again out of order.
/// Tests: `unread_handshake_data`, `the_largest_honest_handshakes_survive_a_bad_link`.
pub(crate) const CRYPTO_BUFFER: u64 = 128 << 10;
/// Gaps in a CRYPTO stream. Losing every other packet of a full buffer makes about 55.
/// Tests: `gaps_in_handshake_data`, `the_largest_honest_handshakes_survive_a_bad_link`.
pub(crate) const CRYPTO_GAPS: usize = 256;
/// Bytes of packets held until their keys exist: a little over an initial window.
/// Test: `packets_that_await_their_keys`.
pub(crate) const EARLY_PACKET_BYTES: usize = 32 << 10;
/// Packets held until their keys exist, however small.
/// Test: `packets_that_await_their_keys`.
pub(crate) const EARLY_PACKETS: usize = 32;

/// Ranges of received packet numbers kept to spot duplicates. Only gaps use them up, so a packet
/// may be any number of places late.
/// Tests: `ranges_of_received_packets`, `one_packet_may_be_thousands_of_places_late`.
pub(crate) const RECEIVED_RANGES: usize = 1024;
/// Ranges in one ACK frame, which must leave room in a packet of the base size.
/// Test: `ranges_of_received_packets`.
pub(crate) const ACK_RANGES: usize = 64;
/// Sent packets remembered per space: twice the default send buffer in packets of the base size.
/// A peer that acknowledges nothing cannot make the record longer.
/// Test: `the_record_of_packets_that_are_never_acknowledged`.
pub(crate) const SENT_PACKETS: usize = 1 << 17;
/// Packets that need no acknowledgement, remembered in case one comes.
/// Test: `acknowledgements_that_are_never_acknowledged_are_forgotten`.
pub(crate) const SENT_ACK_ONLY_PACKETS: usize = 1024;
/// Lost packets remembered, so that a late acknowledgement can show the loss to be false.
/// Test: `the_record_of_packets_that_are_never_acknowledged`.
pub(crate) const LOST_PACKETS: usize = 4096;
/// The most reordering, in packets, that loss detection learns to tolerate.
/// Test: `no_late_acknowledgement_turns_loss_detection_off`.
pub(crate) const MAX_PACKET_THRESHOLD: u64 = 1 << 14;
/// The most packets that we ask a peer to take before it acknowledges.
/// Test: `we_never_ask_a_peer_to_wait_for_more_than_128_packets`.
pub(crate) const MAX_ACK_THRESHOLD: u64 = 128;

/// Gaps that a stream may have whatever its window. A packet that would open one too many is
/// left unacknowledged and comes again, so no honest transfer fails on this bound.
/// Test: `a_frame_that_opens_one_gap_too_many_is_left_to_come_again`.
pub(crate) const STREAM_GAPS: usize = 64;
/// Window bytes that earn a stream one more gap: less than two full packets.
/// Tests: `the_largest_window_takes_its_gaps_in_the_worst_order`,
/// `losing_every_other_packet_of_a_whole_window_is_not_too_many_gaps`.
pub(crate) const WINDOW_PER_GAP: u64 = 2048;
/// How much a byte of stream data may grow its connection's window, so that a peer must pay for
/// its part of the endpoint's budget. Slow start needs about three.
/// Tests: `sparse_bytes_and_resets_earn_no_window`,
/// `a_gigabit_at_100_ms_is_full_in_the_fifth_second`.
pub(crate) const WINDOW_GROWTH_PER_BYTE: u64 = 4;
/// Free blocks that an endpoint keeps of each size.
/// Test: `a_burst_leaves_only_a_few_free_blocks_behind`.
pub(crate) const POOLED_BLOCKS: usize = 64;
/// Receive capacity that a connection may hold beyond its window before blocks get smaller.
/// Test: `blocks_shrink_before_many_streams_hold_many_times_the_window`.
pub(crate) const SPARE_BLOCK_BYTES: u64 = 4 << 20;
/// How long a drained stream keeps its block.
/// Test: `an_idle_stream_gives_its_block_back`.
pub(crate) const IDLE_BLOCK_TIME: Duration = Duration::from_millis(500);
/// Unsent bytes that any one stream may queue, so that no stream starves another's writer.
/// Test: `a_reader_that_never_reads_holds_up_writers_and_little_memory`.
pub(crate) const MIN_STREAM_BACKLOG: u64 = 64 << 10;
/// Unsent bytes that a connection's streams share when the congestion window is smaller.
/// Test: `a_reader_that_never_reads_holds_up_writers_and_little_memory`.
pub(crate) const MIN_CONNECTION_BACKLOG: u64 = 1 << 20;
/// The most streams of one kind (RFC 9000 §4.6).
/// Test: `a_stream_count_above_2_to_the_60`.
pub(crate) const MAX_STREAM_COUNT: u64 = 1 << 60;
/// What a queued datagram costs besides its bytes, so that empty ones are bounded too.
/// Test: `empty_datagrams_count_against_the_queue`.
pub(crate) const DATAGRAM_OVERHEAD: usize = 32;

/// Connection IDs that we issue, and that we store for the peer: one in use, one for the previous
/// address, and spares for probing.
/// Tests: `one_connection_id_too_many`,
/// `we_issue_five_connection_ids_however_many_the_peer_would_take`.
pub(crate) const ACTIVE_CONNECTION_IDS: u64 = 5;
/// Unacknowledged retirements of the peer's IDs; RFC 9000 §5.1.2 asks for twice the active limit.
/// Tests: `retirements_that_are_never_acknowledged`,
/// `honest_ends_may_rotate_ids_as_fast_as_they_like`.
pub(crate) const PENDING_RETIREMENTS: usize = 64;
/// Gaps in the sequence numbers of the peer's IDs. Honest ones are consecutive.
/// Test: `gaps_in_the_sequence_of_connection_ids`.
pub(crate) const CONNECTION_ID_GAPS: usize = 64;
/// Address pairs tracked besides the one in use.
/// Test: `only_the_newest_addresses_are_tracked`.
pub(crate) const ALTERNATE_ROUTES: usize = 3;
/// Unanswered PATH_CHALLENGE frames per address pair; the newest are kept.
/// Test: `only_the_newest_path_challenges_are_answered`.
pub(crate) const PATH_RESPONSES: usize = 4;
/// Our own PATH_CHALLENGE frames per address pair whose answer still counts.
/// Test: `only_an_answer_to_one_of_the_latest_challenges_counts`.
pub(crate) const PATH_CHALLENGES: usize = 8;

/// The most paths that a configuration may allow at once. Each burst looks at all of them.
/// Test: `no_setting_allows_more_than_32_paths`.
pub(crate) const MAX_PATHS: u32 = 32;
/// Closed paths whose figures are kept; a peer may open and close any number.
/// Test: `the_lower_limit_holds_and_closing_a_path_makes_room_for_ever`.
pub(crate) const CLOSED_PATHS: usize = 16;
/// Events that may wait before those about paths displace each other: four for every path.
/// Test: `events_about_paths_are_bounded_if_nobody_takes_them`.
pub(crate) const PATH_EVENTS: usize = 4 * MAX_PATHS as usize;
/// Runs of data that wait for a path to carry a copy of them.
/// Test: `a_path_that_falls_behind_keeps_only_the_newest_copies`.
pub(crate) const PENDING_COPIES: usize = 1024;
/// Addresses that a server announces, and that a client keeps. Each may draw our probes.
/// Test: `only_a_server_announces_addresses_and_only_well_formed_ones`.
pub(crate) const ANNOUNCED_ADDRESSES: usize = 8;

/// Connections of a server, by default. Idle, they take about a gigabyte.
/// Test: `connections_beyond_the_cap_are_refused_until_one_ends`.
pub(crate) const CONNECTIONS: u64 = 100_000;
/// Clients' handshakes under way, by default: a second's work for one core.
/// Tests: `proven_clients_are_refused_once_the_handshakes_are_used_up`,
/// `forged_handshakes_switch_retry_on_and_never_fill_the_server`.
pub(crate) const HANDSHAKES: u64 = 4096;
/// The buffers of all of an endpoint's connections, by default: four times the windows' growth.
/// Test: `peers_that_never_read_cannot_take_all_of_the_memory`.
pub(crate) const BUFFER_MEMORY: u64 = 4 << 30;
/// What a connection may have unacknowledged however scarce memory is: an initial window.
/// Test: `peers_that_never_read_cannot_take_all_of_the_memory`.
pub(crate) const UNRATIONED_SEND_BYTES: u64 = 16 << 10;
/// How long a connection may hold more than its share of scarce memory: a few losses' repair.
/// Test: `quiet_hoarders_go_before_an_honest_transfer_meets_the_cap`.
pub(crate) const HOARDING_TIME: Duration = Duration::from_secs(1);
/// Endpoints that one server may be split into. One byte of a connection ID can pick among them.
/// Test: `a_server_has_from_one_to_256_shards`.
pub(crate) const SHARDS: usize = 256;
/// How long a ticket under shared keys lasts, whether or not they are rotated.
/// Test: `a_ticket_expires_although_its_key_does_not`.
pub(crate) const TICKET_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// Bytes that follow a first packet while the application decides on the connection.
/// Test: `datagrams_of_an_undecided_attempt`.
pub(crate) const INCOMING_BYTES: usize = 32 << 10;
/// The same, over all undecided connections.
/// Test: `undecided_attempts_by_number_and_by_size`.
pub(crate) const TOTAL_INCOMING_BYTES: usize = 32 << 20;
/// The least time between stateless resets, which anyone can trigger.
/// Test: `stateless_resets_are_rare_and_shorter_than_their_cause`.
pub(crate) const STATELESS_RESET_INTERVAL: Duration = Duration::from_millis(1);
/// A Retry token need only outlast a few retransmissions.
/// Test: `a_retry_token_that_has_expired`.
pub(crate) const RETRY_TOKEN_LIFETIME: Duration = Duration::from_secs(30);
/// A NEW_TOKEN token is good for this long; addresses change hands.
/// Test: `a_token_spares_the_retry_for_one_day`.
pub(crate) const ADDRESS_TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// Spent NEW_TOKEN tokens that a server remembers, to refuse their replay.
/// Test: `a_token_counts_once_while_it_is_among_the_latest_spent`.
pub(crate) const SPENT_TOKENS: usize = 1 << 14;
/// The longest token that a client echoes; an Initial packet must keep room for frames.
/// Test: `a_client_keeps_a_few_tokens_and_none_that_is_too_long`.
pub(crate) const TOKEN_BYTES: usize = 768;
/// Servers for which a client keeps tickets and tokens.
/// Test: `a_client_remembers_only_its_latest_servers`.
pub(crate) const REMEMBERED_SERVERS: usize = 256;
/// Tickets, and tokens, that a client keeps for one server.
/// Test: `a_client_keeps_a_few_tokens_and_none_that_is_too_long`.
pub(crate) const TICKETS_PER_SERVER: usize = 8;
/// The longest reason that we send with a close, so that it fits beside other packets.
/// Test: `a_long_close_reason_is_cut_between_characters`.
pub(crate) const CLOSE_REASON_BYTES: usize = 256;

// PSP

/// Derived keys that a receiver keeps by default, however many associations there are.
/// Test: `the_cache_is_bounded_and_forgets_evicted_keys`.
pub(crate) const PSP_CACHED_KEYS: usize = 1024;
/// How far a packet may be overtaken and still be told from a replay; a kibibyte of bits.
/// Test: `the_replay_window_agrees_with_a_set`.
pub(crate) const PSP_REPLAY_WINDOW: u64 = 8128;
/// Keys that a connection issues at a time: one to use, and spares for new routes and for wear.
/// Test: `only_the_newest_sets_are_kept`.
pub(crate) const PSP_KEYS_PER_SET: usize = 3;
/// Sets whose SPIs a connection accepts: the newest, and earlier ones for packets under way.
/// Test: `only_the_newest_sets_are_kept`.
pub(crate) const PSP_KEY_SETS: usize = 3;
/// How often a client tries to validate the server's PSP port, for about a second each time.
/// Test: `a_blocked_port_is_given_up_after_three_probes_or_ten_seconds`.
pub(crate) const PSP_PROBES: u8 = 3;
/// How long either end waits for the move to PSP.
/// Test: `a_blocked_port_is_given_up_after_three_probes_or_ten_seconds`.
pub(crate) const PSP_SETUP_TIME: Duration = Duration::from_secs(10);

#[cfg(feature = "extension")]
pub(crate) use self::extension::*;

#[cfg(feature = "extension")]
mod extension {
    /// Extensions that one connection takes in its life. Each event looks at all of them.
    /// Test: `instances_are_bounded_and_freed_at_the_close`.
    pub(crate) const EXTENSIONS: usize = 32;
    /// Frames that one extension may have waiting. More is a flood.
    /// Tests: `a_growing_flood_of_frames_is_an_error`, `reservations_are_bounded`.
    pub(crate) const RESERVED_FRAMES: usize = 256;
    /// Reservations that one packet serves, so that empty ones cannot keep it open for ever.
    /// Test: `a_packet_serves_only_so_many_reservations`.
    pub(crate) const EXTENSION_FRAMES_PER_PACKET: usize = 64;
    /// Injections, recoveries and probes that one packet or call may set off, directly or not.
    /// Test: `a_chain_of_injections_comes_to_an_end`.
    pub(crate) const EXTENSION_REQUESTS: usize = 1024;
    /// Unread messages that one extension has for the application; the newest are kept.
    /// Test: `only_the_newest_unread_messages_are_kept`.
    pub(crate) const EXTENSION_MESSAGE_BYTES: usize = 1 << 20;
    /// The transport parameters of all extensions, which must leave a hello within its bound.
    /// Test: `parameters_must_leave_room_in_the_hello`.
    pub(crate) const EXTENSION_PARAMETER_BYTES: usize = 8 << 10;
    /// Padding that an extension may have each packet leave: a twentieth of the base size.
    /// Test: `output_and_spare_room_are_bounded`.
    pub(crate) const SPARE_ROOM: usize = 64;
}

// TCPLS

/// Handshake records that a client holds until their message is whole: TLS's largest, with room
/// for records of a few bytes each.
/// Test: `a_hello_in_records_of_one_byte_is_cut_off`.
pub(crate) const HANDSHAKE_RECORD_BYTES: usize = 256 << 10;
/// Bytes of 0-RTT records. It is what a rustls server skips once early data has been switched off.
/// Test: `early_streams_arrive_whether_they_are_accepted_or_not`.
pub(crate) const EARLY_RECORD_BYTES: usize = 16 << 10;
/// A handshake message after the handshake: as much as rustls takes during it.
/// Test: `an_oversized_ticket_is_refused`.
pub(crate) const TICKET_MESSAGE_BYTES: usize = 0xffff;
/// The smallest record size, which holds the longest message and its fields.
/// Test: `streams_of_any_size_arrive_with_either_back_end_and_any_record_size`.
pub(crate) const MIN_RECORD_SIZE: usize = 1200;
/// Unacknowledged frames on one TCP connection: the default send buffer in the smallest records,
/// twice over. A peer that acknowledges nothing cannot make the record longer.
/// Test: `a_sender_that_hears_no_acknowledgement_stops_and_later_goes_on`.
pub(crate) const SENT_FRAMES: usize = 1 << 17;
/// Unacknowledged reports, echoes and heartbeats on one TCP connection. A peer can ask for any
/// number of reports; an honest one leaves a few outstanding.
/// Test: `a_peer_that_acknowledges_nothing_gets_few_reports`.
pub(crate) const UPKEEP_FRAMES: usize = 64;
/// Lost TCP connections whose data is remembered until the peer says how much of it arrived.
/// Test: `only_the_latest_lost_connections_are_remembered`.
pub(crate) const DEPARTED_CONNECTIONS: usize = 4;

/// The longest message. A program goes in parts of this size.
/// Test: `a_peer_cannot_make_us_hold_more_than_the_window`.
pub(crate) const MESSAGE_BYTES: usize = 1024;
/// How far a message may be ahead of the oldest that is missing.
/// Test: `a_peer_cannot_make_us_hold_more_than_the_window`.
pub(crate) const MESSAGE_WINDOW: u64 = 128;
/// Unacknowledged messages of ours beyond which a peer may cause no more. The application's own
/// options stop at a quarter of it, and a program adds at most another quarter.
/// Test: `a_peer_cannot_pile_up_answers_or_code`.
pub(crate) const MESSAGE_BACKLOG: usize = 1024;
/// The largest eBPF object; a congestion controller with its type information takes a tenth.
/// Tests: `a_peer_cannot_pile_up_answers_or_code`, `options_go_up_to_their_sizes`.
pub(crate) const PROGRAM_BYTES: usize = 250 << 10;
/// The longest name that Linux allows a congestion controller.
/// Test: `options_go_up_to_their_sizes`.
pub(crate) const CONTROLLER_NAME_BYTES: usize = 15;
/// Notices, and answers to options, that wait for the application; the newest are kept.
/// Test: `a_peer_cannot_pile_up_answers_or_code`.
pub(crate) const QUEUED_NOTICES: usize = 64;
/// Join tokens that a server keeps fresh, and that a client keeps.
/// Test: `no_setting_gives_a_client_more_than_32_tokens`.
pub(crate) const JOIN_TOKENS: usize = 32;

/// The silence that loses a TCP connection by default: in a session with one path, and with more.
/// Test: `silence_loses_a_connection_sooner_if_there_is_another`.
pub(crate) const USER_TIMEOUTS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(1)];
/// The shortest user timeout, which bounds how often a peer can have us ping.
/// Test: `a_peers_user_timeout_is_kept_within_reason`.
pub(crate) const MIN_USER_TIMEOUT: Duration = Duration::from_millis(100);
/// Times are capped at this, far beyond any use, so that sums of them cannot overflow.
/// Test: `a_peers_user_timeout_is_kept_within_reason`.
pub(crate) const MAX_TCPLS_TIME: Duration = Duration::from_secs(1 << 30);
/// How long each step of a join may take. It outlasts two lost SYNs.
/// Test: `a_join_that_gets_no_answer_fails_in_four_seconds`.
pub(crate) const JOIN_TIMEOUT: Duration = Duration::from_secs(4);
/// Joins in a row that every path must have had refused before the session counts as forgotten.
/// Test: `three_refused_joins_end_a_session`.
pub(crate) const JOIN_REFUSALS: u32 = 3;
/// How long a session that has no idle timeout outlives its last TCP connection.
/// Test: `a_session_outlives_its_last_connection_by_a_minute`.
pub(crate) const ORPHAN_TIME: Duration = Duration::from_secs(60);
