name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      # The test cluster needs cgroup v1, which hosted runners lack.
      ERRAND_TEST_NO_CLUSTER: 1
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The tests make namespaces and mounts.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run

  # Many behaviour tests need Linux, so only those of the shell run.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    env:
      ERRAND_TEST_QUICK: 1
      ERRAND_TEST_BASH: /bin/bash
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: rustup target add aarch64-unknown-linux-musl
      - run: cargo clippy --workspace --all-targets --locked -- -D warnings
      - run: cargo run --locked -- doctor && cargo run --locked -- run examples/rename.py
      - run: cargo test --workspace --locked --lib --test local --no-fail-fast
      - run: cargo test --workspace --locked --test behaviour other_shells
        if: ${{ !cancelled() }}

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: scripts/check-install

  # The guests of released wheels, each on its own processor.
  guests:
    strategy:
      matrix:
        include:
          - { os: ubuntu-24.04, target: x86_64-unknown-linux-musl }
          - { os: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      ERRAND_GUEST_TARGETS: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --target "$ERRAND_GUEST_TARGETS"
      - run: cargo +1.95 test --workspace --locked --test core
