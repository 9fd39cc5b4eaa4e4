name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  # Every wheel holds both guests, and the build fails if either does.
  ERRAND_GUEST_TARGETS: x86_64-unknown-linux-musl,aarch64-unknown-linux-musl
  # This makes errand and its guests smaller and a little quicker, and is slow to build.
  CARGO_PROFILE_RELEASE_LTO: fat

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { os: macos-15-intel, target: x86_64-apple-darwin }
          - { os: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --target "$ERRAND_GUEST_TARGETS"
      # On Linux it builds in a manylinux image, so that the binary runs on glibc 2.17 and later.
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: "1.95"
          manylinux: "2014"
          docker-options: --env ERRAND_GUEST_TARGETS --env CARGO_PROFILE_RELEASE_LTO
          before-script-linux: echo "$ERRAND_GUEST_TARGETS" | tr , ' ' | xargs rustup target add
          args: --out wheels
      - name: Try the wheel, and pack its binary
        env:
          TARGET: ${{ matrix.target }}
        run: |
          python3 -m venv venv
          venv/bin/pip install --no-index wheels/*.whl
          venv/bin/errand run examples/rename.py
          venv/bin/python -c 'import errand; assert errand.Session({}).exec(["true"]).exit_code == 0'
          # On Linux, a real container must be served by the guest.
          if [ "$RUNNER_OS" = Linux ]; then
            venv/bin/errand --backend docker --set terminal.docker_image=busybox exec cat /proc/1/comm | grep errand-init
          fi
          mkdir dist
          cp wheels/*.whl dist
          tar -czf "dist/errand-$TARGET.tar.gz" LICENSE-* -C venv/bin errand
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum -- *.whl *.tar.gz >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
