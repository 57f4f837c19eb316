#!/usr/bin/env bash
# `check` checks instructions, attention and fixtures on a card, and `time` races PyTorch there. Further arguments go
# to gpu_check.py. Each adds rows to gpu-rows.jsonl, and ends within ten minutes. It installs nothing.
set -euo pipefail
case ${1:-} in
check) parts=(instructions attention fixtures) ;;
time) parts=(timings) ;;
*)
    echo "usage: [PYTHON=python3] $0 check|time [OPTION...]" >&2
    exit 2
    ;;
esac
root=$(cd "$(dirname "$0")/.." && pwd) python=${PYTHON:-python3}
own=$("$python" -c 'import sys; print(":".join(filter(None, sys.path)))')
export PYTHONPATH=$root:$root/packages/ours:$own:$root/packages/spare
exec timeout --verbose --kill-after=5 590 "$python" "$root/scripts/gpu_check.py" --parts "${parts[@]}" \
    --rows gpu-rows.jsonl "${@:2}"
