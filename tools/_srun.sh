#!/usr/bin/env bash
# _srun.sh PARTITION JOB_NAME SCRIPT [ARGUMENT...]: start one torchrun on each node of a Slurm job.
set -euo pipefail
gpus=${GPUS:-8}
per_node=${GPUS_PER_NODE:-8}
if [ "$gpus" -lt "$per_node" ]; then per_node=$gpus; fi
if [ $((gpus % per_node)) -ne 0 ]; then
  echo "GPUS ($gpus) must be a multiple of GPUS_PER_NODE ($per_node)." >&2
  exit 2
fi
export NNODES=$((gpus / per_node))
unset NODE_RANK

# The first node is known only inside the job. GRES=none runs on CPUs.
# shellcheck disable=SC2016,SC2086
exec srun --partition="$1" --job-name="$2" --nodes="$NNODES" --ntasks="$NNODES" \
  --ntasks-per-node=1 --gres="${GRES:-gpu:$per_node}" \
  --cpus-per-task=$((${CPUS_PER_TASK:-5} * per_node)) --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
  bash -c 'MASTER_ADDR=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1) exec bash "$@"' \
  bash "$(dirname "$0")/_torchrun.sh" "$per_node" "${@:3}"
