// SPDX-License-Identifier: MIT OR Apache-2.0
//
// CUBIC (RFC 9438), without HyStart, for a TCPLS peer to load:
//
//     clang -O2 -g -target bpf -c cubic.bpf.c -o cubic.bpf.o

#include "tcp.h"

// Fractions are in 1024ths.
enum {
	ONE = 1024,
	// What a congestion event leaves of the window (§4.6).
	BETA = 717,
	// The segments to add per round trip that match Reno's mean rate (§4.3).
	ALPHA = 3 * (ONE - BETA) * ONE / (ONE + BETA),
};

// With C = 0.4 (§5.1), the curve rises by one segment for this many cubic milliseconds.
#define CUBED_MS_PER_SEGMENT 2500000000ULL
// Keeps a cube within 64 bits.
#define LONGEST_MS (1 << 20)

struct cubic {
	// When the last acknowledgement of this stage of congestion avoidance came; 0 outside one.
	u64 last_ack_us;
	// How long the window has been in use in this stage.
	u64 elapsed_us;
	// The window that Reno would have, in fractions.
	u64 w_est;
	// The window at which the curve levels off, and when.
	u32 w_max;
	u32 k_ms;
	// The window just before the latest reduction.
	u32 prior_window;
};

static u32 cube_root(u64 value)
{
	u64 root = 0;

#pragma unroll
	for (u64 bit = LONGEST_MS / 2; bit; bit /= 2) {
		u64 larger = root + bit;

		// By the sign of the difference: a branch here would have the verifier try every root.
		u64 excess = value - larger * larger * larger;
		asm volatile("%0 >>= 63" : "+r"(excess));
		root = larger - bit * excess;
	}
	return root;
}

static u64 curve(const struct cubic *cubic, u64 at_us)
{
	u64 at = at_us / 1000, k = cubic->k_ms;
	u64 distance = at > k ? at - k : k - at;

	if (distance > LONGEST_MS)
		distance = LONGEST_MS;
	u64 change = distance * distance * distance / CUBED_MS_PER_SEGMENT;

	if (at > k)
		return cubic->w_max + change;
	return cubic->w_max > change ? cubic->w_max - change : 0;
}

static void start_stage(struct cubic *cubic, u32 window, u64 now_us)
{
	// With no earlier peak above the window, the curve starts level (§4.8, §4.10).
	if (cubic->w_max < window)
		cubic->w_max = window;
	cubic->k_ms = cube_root((u64)(cubic->w_max - window) * CUBED_MS_PER_SEGMENT);
	cubic->w_est = (u64)window * ONE;
	cubic->elapsed_us = 0;
	cubic->last_ack_us = now_us;
}

SECTION("struct_ops") void cubic_init(u64 *arguments)
{
	struct cubic *cubic = state_of(arguments);

	cubic->last_ack_us = 0;
	cubic->w_max = 0;
	cubic->prior_window = 0;
}

SECTION("struct_ops") void cubic_on_ack(u64 *arguments)
{
	struct tcp_sock *tcp = tcp_of(arguments);
	struct cubic *cubic = state_of(arguments);
	u64 window = tcp->snd_cwnd, acked = (u32)arguments[2];
	u64 now_us = tcp->tcp_mstamp, rtt_us = tcp->srtt_us / 8;

	// A window that is not in use must not grow (§5.8).
	if (!window || window >= 2ULL * tcp->max_packets_out)
		return;
	if (window < tcp->snd_ssthresh) {
		tcp->snd_cwnd = window + acked < tcp->snd_ssthresh ? window + acked : tcp->snd_ssthresh;
		return;
	}
	if (!cubic->last_ack_us)
		start_stage(cubic, window, now_us);
	// Idle time must not count (§4.2), and a longer pause than a round trip was idle.
	u64 pause_us = now_us - cubic->last_ack_us;

	cubic->elapsed_us += pause_us < rtt_us ? pause_us : rtt_us;
	cubic->last_ack_us = now_us;

	u64 alpha = cubic->w_est < (u64)cubic->prior_window * ONE ? ALPHA : ONE;

	cubic->w_est += (alpha * acked + window / 2) / window;
	u64 target = curve(cubic, cubic->elapsed_us + rtt_us);

	if (curve(cubic, cubic->elapsed_us) < cubic->w_est / ONE)
		target = cubic->w_est / ONE;
	if (target > window * 3 / 2)
		target = window * 3 / 2;
	if (target <= window)
		return;
	// Each acknowledged segment adds (target - window) / window (§4.4).
	u64 credit = tcp->snd_cwnd_cnt + acked * (target - window);

	tcp->snd_cwnd = window + credit / window;
	tcp->snd_cwnd_cnt = credit % window;
}

SECTION("struct_ops") u32 cubic_reduce(u64 *arguments)
{
	struct cubic *cubic = state_of(arguments);
	u64 window = tcp_of(arguments)->snd_cwnd, reduced = window * BETA / ONE;

	// Fast convergence (§4.7): a falling peak suggests a new flow, so leave it room.
	cubic->w_max = window < cubic->w_max ? (window + reduced) / 2 : window;
	cubic->prior_window = window;
	cubic->last_ack_us = 0;
	return reduced > 2 ? reduced : 2;
}

// After a loss that was none (§4.9).
SECTION("struct_ops") u32 cubic_undo(u64 *arguments)
{
	struct tcp_sock *tcp = tcp_of(arguments);

	return tcp->snd_cwnd > tcp->prior_cwnd ? tcp->snd_cwnd : tcp->prior_cwnd;
}

// After a timeout, the curve starts afresh (§4.8).
SECTION("struct_ops") void cubic_on_state(u64 *arguments)
{
	struct cubic *cubic = state_of(arguments);

	if ((u8)arguments[1] == TCP_CA_LOSS) {
		cubic->w_max = 0;
		cubic->last_ack_us = 0;
	}
}

SECTION(".struct_ops.link") struct tcp_congestion_ops cubic = {
	.init = (void *)cubic_init,
	.cong_avoid = (void *)cubic_on_ack,
	.ssthresh = (void *)cubic_reduce,
	.undo_cwnd = (void *)cubic_undo,
	.set_state = (void *)cubic_on_state,
	// The receiver completes it, so that each registration has a name of its own.
	.name = "ebbtide",
};
