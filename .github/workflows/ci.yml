name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      # The peers are Debian 12's packages; Ubuntu has Chromium only as a snap.
      image: rust:1.95-bookworm
      # The tests make namespaces and TUN devices, load eBPF, orphan processes and bind ::1.
      options: --privileged --init --sysctl net.ipv6.conf.all.disable_ipv6=0
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Allow user namespaces, which Ubuntu's kernel restricts and bubblewrap needs
        run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns

      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - uses: actions/cache@v4
        with:
          path: |
            /usr/local/cargo/registry
            ~/.cache/ebbtide/target
          key: rust-1.95-${{ hashFiles('**/Cargo.lock') }}

      - run: .ci/run
