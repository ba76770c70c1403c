#!/usr/bin/env bash
# One torchrun per node of a Slurm job. Submit it from the checkout, or set LAUNCH_DIR to this folder.
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sbatch [TORCHRUN OPTION...] SCRIPT [ARGUMENT...]
# Two minutes before the time limit the ranks get SIGTERM, on which examples/train.py saves.
#SBATCH --job-name=cpattn
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append
set -euo pipefail
: "${SLURM_JOB_ID:?submit this file with sbatch}"
launcher=${LAUNCH_DIR:-$SLURM_SUBMIT_DIR/launch}/multinode.sh # Slurm runs a copy of this file, from elsewhere
[ -x "$launcher" ] || { echo "$launcher is missing; submit from the checkout, or set LAUNCH_DIR" >&2; exit 2; }
export NNODES=$SLURM_JOB_NUM_NODES MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110} # seconds to save after SIGTERM
exec srun --cpu-bind=none bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' - "$launcher" "$@"
