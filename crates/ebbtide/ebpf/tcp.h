// SPDX-License-Identifier: MIT OR Apache-2.0
//
// What a congestion controller needs of the kernel's types. The loader finds each field by its
// name, so no kernel headers are needed, and one object suits many kernels.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define RELOCATED __attribute__((preserve_access_index))

struct sock;

struct inet_connection_sock {
	u64 icsk_ca_priv[13];
} RELOCATED;

// Windows count segments.
struct tcp_sock {
	u32 snd_cwnd;
	u32 snd_cwnd_cnt;
	u32 snd_ssthresh;
	u32 prior_cwnd;
	u32 max_packets_out;
	// Eight times the smoothed round-trip time.
	u32 srtt_us;
	u64 tcp_mstamp;
} RELOCATED;

struct tcp_congestion_ops {
	void (*init)(struct sock *);
	void (*cong_avoid)(struct sock *, u32 ack, u32 acked);
	u32 (*ssthresh)(struct sock *);
	u32 (*undo_cwnd)(struct sock *);
	void (*set_state)(struct sock *, u8 state);
	char name[16];
};

enum { TCP_CA_LOSS = 4 };

// Every operation gets its arguments as an array, with the socket first.
static inline struct tcp_sock *tcp_of(u64 *arguments)
{
	return (struct tcp_sock *)arguments[0];
}

// The socket's room for its controller.
static inline void *state_of(u64 *arguments)
{
	return ((struct inet_connection_sock *)arguments[0])->icsk_ca_priv;
}

// The kernel takes only controllers whose licence is compatible with its own.
char licence[] SECTION("license") = "Dual MIT/GPL";
