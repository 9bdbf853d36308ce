#!/usr/bin/env bash
# Reads NNODES, NODE_RANK, MASTER_ADDR and PORT. Without GPUs, GPUS is the number of processes.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: $0 CONFIG GPUS [OPTION...]" >&2
  exit 2
fi
exec bash "$(dirname "$0")/_torchrun.sh" "$2" train.py "$1" --launcher pytorch "${@:3}"
