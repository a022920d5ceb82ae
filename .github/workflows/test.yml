name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: tests
            script: tools/test
          - name: Rust API
            script: tools/test-release api
          - name: aarch64
            script: tools/test-aarch64
          - name: install
            script: tools/package && tools/test-install
    env:
      # Nothing is built twice.
      CARGO_INCREMENTAL: 0
    steps:
      - uses: actions/checkout@v5
        with:
          # tools/test-release builds the last release from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # A newer Rust brings new lints, and formats of rustdoc that the pinned cargo-semver-checks cannot read.
      - name: Pin Rust
        run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - name: Make room for torch and vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Let the tests make user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ${{ matrix.script }}
