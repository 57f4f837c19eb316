#!/usr/bin/env bash
# Installs what the tests need, and runs the linters and the tests. Arguments go to pytest: `-m slow` runs the slow suite.
set -euo pipefail
# shellcheck source=scripts/environment.sh
. "$(dirname "$0")/environment.sh"

# The slow suite has packages of its own, and its models are too large to hold several at once.
extras=dev workers=auto
if [[ " $*" =~ \ -m.*slow && ! "$*" =~ not\ slow ]]; then
    extras=slow workers=0
fi

# Without these system tools a few tests skip. Only root installs Debian's, and CI allows no skip.
install_system_tools() {
    # Debian has no actionlint, so it comes from conda-forge.
    if ! command -v actionlint >/dev/null; then
        if command -v micromamba >/dev/null; then
            micromamba create --quiet --yes --prefix "$PWD/.venv/tools" --channel conda-forge actionlint shellcheck >/dev/null
        else
            echo "A test will skip without actionlint; with micromamba on the PATH, this script installs it" >&2
        fi
    fi
    missing=()
    command -v shellcheck >/dev/null || missing+=(shellcheck)
    command -v dot >/dev/null || missing+=(graphviz)
    compgen -G '/etc/OpenCL/vendors/*.icd' >/dev/null || missing+=(pocl-opencl-icd)
    command -v oclgrind >/dev/null || missing+=(oclgrind)
    command -v clang-19 >/dev/null || missing+=(clang-19)
    command -v g++ >/dev/null || missing+=(g++)
    command -v valgrind >/dev/null || missing+=(valgrind)
    command -v qemu-aarch64 >/dev/null || missing+=(qemu-user)
    if [ "$(uname -m)" = x86_64 ]; then
        command -v aarch64-linux-gnu-gcc >/dev/null || missing+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
    fi
    if [ ${#missing[@]} -gt 0 ]; then
        if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
            apt-get update -qq
            DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
        else
            echo "Some tests will skip without these Debian packages: ${missing[*]}" >&2
        fi
    fi
}

# pycuda takes a core for a minute, and Debian's packages about as long, so both go on while the rest is installed.
make_venv
PATH=$PATH:$PWD/.venv/tools/bin
install_system_tools &
installer=$!
builder=""
if [ "$(uname)" = Linux ] && ! compgen -G '.venv/lib/*/site-packages/pycuda' >/dev/null; then
    PYTHON=$PWD/.venv/bin/python scripts/build_pycuda.sh .venv/wheels >.venv/pycuda.log 2>&1 &
    builder=$!
fi
install_into_venv "$extras"

ruff check .
ruff format --check .
mypy
lint-imports
wait "$installer"
if [ -n "$builder" ]; then
    if wait "$builder"; then
        pip install --quiet --constraint requirements.lock .venv/wheels/pycuda-*.whl >&2
    else
        echo "Some tests will skip without pycuda, which needs g++ and Python's headers to build:" >&2
        tail -n 5 .venv/pycuda.log >&2
    fi
fi
# With a worker on every core, the references' own threads would only spin against each other.
if [ "$workers" = auto ]; then
    export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1
fi
pytest -q -rs -n "$workers" --dist worksteal "$@"
