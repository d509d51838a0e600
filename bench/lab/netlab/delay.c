// A delay line between two TUN devices: delay MICROSECONDS FD FD.
//
// No packet leaves early. When stdin closes, it prints how late the latest one was, in
// microseconds, and exits.

#define _GNU_SOURCE
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { MTU = 1500, BILLION = 1000000000 };
// Holds 100 ms of 1 Gbit/s. While it is full, packets wait in the device.
enum { SLOTS = 1 << 14 };

struct packet {
    int64_t due;
    ssize_t length;
    char bytes[MTU];
};

struct line {
    int from, to;
    uint64_t head, tail;
    struct packet slots[SLOTS];
};

static struct line lines[2];
static int64_t worst_lateness;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * BILLION + time.tv_nsec;
}

static int has_room(const struct line *line) { return line->tail - line->head < SLOTS; }

static void admit(struct line *line, int64_t delay) {
    while (has_room(line)) {
        struct packet *packet = &line->slots[line->tail % SLOTS];
        packet->length = read(line->from, packet->bytes, MTU);
        if (packet->length <= 0) return;
        packet->due = now() + delay;
        line->tail++;
    }
}

// Returns the nanoseconds until the next packet is due.
static int64_t release(struct line *line) {
    for (; line->head != line->tail; line->head++) {
        struct packet *packet = &line->slots[line->head % SLOTS];
        int64_t lateness = now() - packet->due;
        if (lateness < 0) return -lateness;
        if (lateness > worst_lateness) worst_lateness = lateness;
        // A device that is down loses the packet, as a cable would.
        if (write(line->to, packet->bytes, packet->length) < 0) continue;
    }
    return BILLION;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: delay MICROSECONDS FD FD\n", stderr);
        return 2;
    }
    int64_t delay = atoll(argv[1]) * 1000;
    lines[0].from = lines[1].to = atoi(argv[2]);
    lines[0].to = lines[1].from = atoi(argv[3]);
    // Packets that are due within this many nanoseconds of each other may share a wake-up.
    prctl(PR_SET_TIMERSLACK, 250000);

    struct pollfd fds[3] = {[2] = {.fd = STDIN_FILENO, .events = POLLIN}};
    while (!fds[2].revents) {
        int64_t wait = BILLION - 1;
        for (int i = 0; i < 2; i++) {
            if (fds[i].revents) admit(&lines[i], delay);
            int64_t next = release(&lines[i]);
            if (next < wait) wait = next;
            fds[i] = (struct pollfd){has_room(&lines[i]) ? lines[i].from : -1, POLLIN, 0};
        }
        ppoll(fds, 3, &(struct timespec){.tv_nsec = wait}, NULL);
    }
    printf("%lld\n", (long long)(worst_lateness / 1000));
    return 0;
}
