#!/usr/bin/env bash
# Packs the checkout and the packages that scripts/on_gpu.sh needs, for a Linux machine with a card and no network.
# That machine supplies Python, llvmlite, and PyTorch with its NVRTC.
set -euo pipefail
if [ $# != 2 ] || ! [[ $1 =~ ^3\.[0-9]+$ ]]; then
    echo "usage: $0 PYTHON_VERSION ARCHIVE, as in: $0 3.12 ocannlc.tar.xz" >&2
    exit 2
fi
most_bytes=$((60 << 20))
root=$(cd "$(dirname "$0")/.." && pwd) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pack=$work/ocannlc

if ! python=$("python$1" -c 'import sys; print(sys.executable)' 2>/dev/null); then
    if ! command -v micromamba >/dev/null; then
        echo "pycuda must be built with Python $1: put python$1, or micromamba, on the PATH" >&2
        exit 2
    fi
    micromamba create --quiet --yes --prefix "$work/python" --channel conda-forge "python=$1" >/dev/null
    python=$work/python/bin/python
fi
PYTHON=$python "$root/scripts/build_pycuda.sh" "$work/wheels"

"$python" -m venv "$work/tools"
install() {
    "$work/tools/bin/pip" --quiet --disable-pip-version-check install --no-deps --no-compile \
        --constraint "$root/requirements.lock" --target "$pack/packages/$1" "${@:2}"
}
# Each is named, because their requirements would bring in what the machine has.
install ours "$work"/wheels/*.whl pytools platformdirs siphash24 \
    ml_dtypes msgpack pyyaml safetensors tqdm xxhash \
    typer annotated-doc shellingham rich markdown-it-py mdurl pygments \
    onnx protobuf onnxscript onnx-ir packaging typing_extensions \
    pytest iniconfig pluggy
# PyTorch was built for the machine's own, so these serve only where it has none.
install spare numpy cuda-bindings cuda-pathfinder
rm -rf "$pack"/packages/ours/onnx/backend/test/data

tar -C "$root" --exclude=__pycache__ -c pyproject.toml ocannlc formats passes profiles fixtures scripts \
    tests/__init__.py tests/support | tar -C "$pack" -x
XZ_OPT=-T0 tar -C "$work" -cJf "$work/archive" ocannlc
size=$(wc -c <"$work/archive")
if [ "$size" -ge "$most_bytes" ]; then
    echo "the archive has $size bytes, and must have fewer than $most_bytes" >&2
    exit 1
fi
mv "$work/archive" "$2"
echo "$2: $((size >> 20)) MiB"
