#!/usr/bin/env bash
# torchrun on one machine, listening on loopback only.
#   launch/local.sh [TORCHRUN OPTION...] SCRIPT [ARGUMENT...]
# NPROC_PER_NODE is the number of ranks: by default one per GPU, or else per core. PYTHON is the interpreter.
set -euo pipefail
source "$(dirname "$0")/arguments.sh"
exec "${PYTHON:-python3}" -m cpattn.cli.launch "${NPROC_PER_NODE:-auto}" "${arguments[@]}"
