#!/usr/bin/env bash
# Reads GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS and PORT.
set -euo pipefail
if [ $# -lt 4 ]; then
  echo "usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [OPTION...]" >&2
  exit 2
fi
exec bash "$(dirname "$0")/_srun.sh" "$1" "$2" train.py "$3" --work-dir "$4" --launcher pytorch "${@:5}"
