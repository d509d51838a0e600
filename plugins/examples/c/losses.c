#include <ebbtide_plugin.h>

EBBTIDE_MANIFEST("plugin.toml");

static uint64_t lost;

EBBTIDE_HOOK(on_lost) {
    uint64_t path_and_packets[2];
    ebbtide_arguments(path_and_packets, 2);
    lost += path_and_packets[1];
    return 0;
}

EBBTIDE_HOOK(count) {
    return lost;
}
