# Sourced by install, run and lint: where things go, and how quiceh links.
cd "$(dirname "${BASH_SOURCE[0]}")"

venv="${EBBTIDE_INTEROP_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/ebbtide/interop-venv}"
target="${CARGO_TARGET_DIR:-$PWD/../target}"

# quiceh asks the linker for libssl.a and libcrypto.a, though aws-lc-sys supplies every symbol
# under other names. Empty archives satisfy it.
interop_cargo() {
    local libraries="$target/interop-empty-libs"
    mkdir -p "$libraries"
    for name in ssl crypto; do
        [ -e "$libraries/lib$name.a" ] || printf '!<arch>\n' >"$libraries/lib$name.a"
    done
    CARGO_TARGET_DIR="$target" RUSTFLAGS="${RUSTFLAGS:-} -L native=$libraries" cargo "$@"
}

# Naming a test gives the dependencies the features that `cargo test` has built them with.
build_tool() {
    (cd .. && CARGO_TARGET_DIR="$target" cargo build --locked --bin ebbtide --test tool)
}

require_install() {
    if ! cmp -s requirements.txt "$venv/requirements.txt"; then
        echo "The peers are missing or out of date: run interop/install." >&2
        exit 1
    fi
}
