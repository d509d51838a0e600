/* Version 1 of Ebbtide's plugin interface, for clang and wasm32:
 *
 *   clang --target=wasm32 -O2 -nostdlib -ffreestanding -mbulk-memory \
 *     -Wl,--no-entry,--strip-all,--stack-first,-z,stack-size=16384 plugin.c -o plugin.wasm
 *
 * No function returns an error: misuse closes the connection, and says why. */

#ifndef EBBTIDE_PLUGIN_H
#define EBBTIDE_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

/* Embeds the manifest, from a file in the directory that clang runs in. */
#define EBBTIDE_MANIFEST(file) \
    __asm__(".section \".custom_section.ebbtide-manifest\",\"\",@\n.incbin \"" file "\"\n")

/* Begins the definition of the hook that the manifest exports as `name`. */
#define EBBTIDE_HOOK(name) __attribute__((export_name(#name))) uint64_t name(void)

#define EBBTIDE_IMPORT(name) __attribute__((import_module("ebbtide_1"), import_name(#name)))

enum ebbtide_field {
    EBBTIDE_NOW = 0,
    EBBTIDE_SIDE = 1,
    EBBTIDE_VERSION = 2,
    EBBTIDE_STREAM_BYTES_SENT = 3,
    EBBTIDE_STREAM_BYTES_RESENT = 4,
    EBBTIDE_STREAM_BYTES_RECEIVED = 5,
    EBBTIDE_UNSENT_BYTES = 6,
    EBBTIDE_MAX_FRAME_SIZE = 7,
    EBBTIDE_MAX_PACKET_SIZE = 8,
    EBBTIDE_RTT = 9,
    EBBTIDE_RTT_VARIATION = 10,
    EBBTIDE_MIN_RTT = 11,
    EBBTIDE_MTU = 12,
    EBBTIDE_BYTES_IN_FLIGHT = 13,
    EBBTIDE_OLDEST_IN_FLIGHT = 14,
    EBBTIDE_CONGESTION_WINDOW = 15,
    EBBTIDE_PACING_RATE = 16,
    EBBTIDE_PROBES = 17,
    EBBTIDE_TIMER = 18,
    EBBTIDE_SPARE_ROOM = 19,
    EBBTIDE_SHOW_PAYLOADS = 20,
};

/* Copies the operation's first arguments. Those of `init` are the settings. */
EBBTIDE_IMPORT(arguments) void ebbtide_arguments(uint64_t *to, size_t count);
/* Copies what fits of the input from `offset` on, and returns how much there is from there on. */
EBBTIDE_IMPORT(input) size_t ebbtide_input(size_t offset, void *to, size_t capacity);
/* Appends to the operation's output. */
EBBTIDE_IMPORT(output) void ebbtide_output(const void *from, size_t len);
/* Only the fields of a path look at `path`. */
EBBTIDE_IMPORT(get) uint64_t ebbtide_get(enum ebbtide_field field, uint64_t path);
EBBTIDE_IMPORT(set) void ebbtide_set(enum ebbtide_field field, uint64_t path, uint64_t value);
/* Asks for one run of `write_frame`, with room for a body of `size`. */
EBBTIDE_IMPORT(reserve_frame) void ebbtide_reserve_frame(uint64_t frame_type, size_t size);
/* Sends a message to the application. */
EBBTIDE_IMPORT(message) void ebbtide_message(const void *from, size_t len);
/* Runs another plugin's operation, and returns its result. */
EBBTIDE_IMPORT(call)
uint64_t ebbtide_call(const char *name, size_t name_len, const void *input, size_t len);
/* Copies what fits of that operation's output, and returns its whole length. */
EBBTIDE_IMPORT(reply) size_t ebbtide_reply(void *to, size_t capacity);
/* These two need the permission inject-payloads. */
EBBTIDE_IMPORT(inject)
void ebbtide_inject(uint64_t path, uint64_t number, const void *payload, size_t len);
EBBTIDE_IMPORT(recovered) void ebbtide_recovered(uint64_t path, uint64_t number);
/* Adds `factor` times `from` to `to`, in GF(256) modulo 0x11d. They must not overlap. */
EBBTIDE_IMPORT(gf_mul_add)
void ebbtide_gf_mul_add(void *to, const void *from, size_t len, uint32_t factor);

#endif
