// SPDX-License-Identifier: MIT OR Apache-2.0
//
// A controller in the manner of TCP Vegas, which few kernels have built in. It keeps a few
// segments queued, and so yields to any flow that fills the queue.

#include "tcp.h"

enum { FEWEST_QUEUED = 2, MOST_QUEUED = 4, SMALLEST_WINDOW = 4 };

struct timid {
	u64 next_decision_us;
	u32 base_rtt_us;
};

SECTION("struct_ops") void timid_init(u64 *arguments)
{
	struct timid *timid = state_of(arguments);

	timid->next_decision_us = 0;
	timid->base_rtt_us = ~0U;
}

SECTION("struct_ops") void timid_on_ack(u64 *arguments)
{
	struct tcp_sock *tcp = tcp_of(arguments);
	struct timid *timid = state_of(arguments);
	u64 window = tcp->snd_cwnd, rtt_us = tcp->srtt_us / 8 + 1;

	if (rtt_us < timid->base_rtt_us)
		timid->base_rtt_us = rtt_us;
	if (tcp->tcp_mstamp < timid->next_decision_us)
		return;
	timid->next_decision_us = tcp->tcp_mstamp + rtt_us;

	u64 queued = window * (rtt_us - timid->base_rtt_us) / rtt_us;

	if (queued > MOST_QUEUED) {
		u64 surplus = (queued - MOST_QUEUED) / 8 + 1;

		window = window > surplus + SMALLEST_WINDOW ? window - surplus : SMALLEST_WINDOW;
		tcp->snd_ssthresh = window;
	} else if (queued < FEWEST_QUEUED) {
		window += window < tcp->snd_ssthresh ? window / 2 : 1;
	}
	tcp->snd_cwnd = window;
}

SECTION("struct_ops") u32 timid_reduce(u64 *arguments)
{
	u32 half = tcp_of(arguments)->snd_cwnd / 2;

	return half > SMALLEST_WINDOW ? half : SMALLEST_WINDOW;
}

SECTION("struct_ops") u32 timid_undo(u64 *arguments)
{
	return tcp_of(arguments)->snd_cwnd;
}

SECTION(".struct_ops.link") struct tcp_congestion_ops timid = {
	.init = (void *)timid_init,
	.cong_avoid = (void *)timid_on_ack,
	.ssthresh = (void *)timid_reduce,
	.undo_cwnd = (void *)timid_undo,
	.name = "ebbtide",
};
