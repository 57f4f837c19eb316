#!/usr/bin/env bash
# Installs ocannlc into .venv, and pipes a bundled GPT through every pass. Then it runs, checks and times it.
set -euo pipefail
# shellcheck source=scripts/environment.sh
. "$(dirname "$0")/environment.sh"
install_into_venv ""

mkdir -p build
set -x
ocannlc frontend fixtures/gpt2_mini/model.py | ocannlc shapes | ocannlc lower | ocannlc schedule |
    ocannlc codegen -o build/gpt2_mini.ocir
ocannlc run build/gpt2_mini.ocir --random-inputs
ocannlc bench build/gpt2_mini.ocir
