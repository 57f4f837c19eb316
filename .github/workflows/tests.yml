name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements.lock
      - uses: mamba-org/setup-micromamba@v2
      - name: Install the system tools, which the script does only as root
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y --no-install-recommends \
            graphviz shellcheck qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
            pocl-opencl-icd oclgrind clang-19 valgrind
      - run: bash .ci/run
