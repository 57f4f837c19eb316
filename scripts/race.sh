#!/usr/bin/env bash
# Installs ocannlc and its peers into .venv, and races them. `--help` has the options.
# With RACE_PYTHON naming a Python that has the peers, nothing is installed. The ocannlc raced is always this checkout.
set -euo pipefail
caller=$PWD
# shellcheck source=scripts/environment.sh
. "$(dirname "$0")/environment.sh"
[ -n "${RACE_PYTHON:-}" ] || install_into_venv race

root=$PWD
python=${RACE_PYTHON:-$root/.venv/bin/python}
cd "$caller"
# A compile time should not include Python's compiling of sources that have changed.
"$python" -m compileall -q "$root"/{ocannlc,formats,passes} >&2
PYTHONPATH=$root:$root/scripts exec "$python" -P -m race "$@"
