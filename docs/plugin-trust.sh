#!/usr/bin/env bash
# Publishes the fec plugin under a new name, has three validators check it, and sends it to a client
# that requires a & (b | c). Everything runs on loopback, in a temporary folder, with the `ebbtide`
# on the PATH. The last line is the report of the client's second connection.
set -euo pipefail

work=$(mktemp -d)
servers=()
clean_up() {
    kill ${servers[@]+"${servers[@]}"} 2>/dev/null || true
    wait
    rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 130' INT TERM
cd "$work"
export XDG_DATA_HOME="$work/data"

step() { printf '\n== %s\n' "$*"; }

# start NAME ARGS...: runs a server on a free port, and waits until it says where.
start() {
    local name=$1
    shift
    ebbtide "$@" --listen 127.0.0.1:0 --json >"$name.json" 2>"$name.log" &
    servers+=($!)
    until [ -s "$name.json" ] || ! kill -0 $! 2>/dev/null; do sleep 0.05; done
    grep -q '"ok":true' "$name.json" || { cat "$name.log" >&2 && exit 1; }
    echo "$name: $(grep 'listening on' "$name.log")"
}

# field NAME KEY: a string from what a server printed.
field() { sed -E "s/.*\"$2\":\[?\"([^\"]*)\".*/\1/" "$1.json"; }
service() { echo "{ key = \"$(field "$1" key)\", url = \"$(field "$1" url)\" }"; }

step "Start a repository and three validators"
start repository plugin repository repository
cat >policy.toml <<EOF
epoch_seconds = 1
max_root_age_seconds = 600
repository = $(service repository)
EOF
for name in a b c; do
    start $name plugin validator $name --plugin-policy policy.toml
done

step "Write the policy; the validators read it again, and begin to cross-check each other"
cat >>policy.toml <<EOF
require = "a & (b | c)"
grant = ["read-payloads", "inject-payloads"]
validators.a = $(service a)
validators.b = $(service b)
validators.c = $(service c)
EOF
cat policy.toml
for party in alice server client; do
    { cat policy.toml && echo "cache = \"$party-cache\""; } >$party.toml
done

step "Publish fec as alice.fec"
ebbtide plugin keygen alice.key
ebbtide plugin publish fec --name alice.fec --signing-key alice.key --plugin-policy alice.toml --wait 30

step "Audit it"
ebbtide plugin audit --signing-key alice.key --plugin-policy alice.toml

step "Stop the repository and c"
kill "${servers[0]}" "${servers[3]}"
wait "${servers[0]}" "${servers[3]}"
servers=("${servers[1]}" "${servers[2]}")

step "Serve a file, and offer the plugin"
mkdir www
head -c 1000000 /dev/urandom >www/file
start server serve www --offer-plugin alice.fec --plugin-policy server.toml
get() {
    ebbtide get "https://$(field server listen)/file" --pin "$(field server pin)" --force \
        --plugin-policy client.toml "$@"
    cmp file www/file
}

step "First connection: the client receives the plugin beside its download"
get 2>&1

step "Second connection: both ends use it"
get --json --quiet
