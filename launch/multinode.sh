#!/usr/bin/env bash
# torchrun on one of several nodes. Run it on each, with NODE_RANK counting from 0.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh [TORCHRUN OPTION...] SCRIPT [ARGUMENT...]
# MASTER_PORT is 29500 by default. NPROC_PER_NODE and PYTHON are as for local.sh.
set -euo pipefail
source "$(dirname "$0")/arguments.sh"
: "${NNODES:?set it to the number of nodes}" "${NODE_RANK:?set it to the number of this node, from 0}"
: "${MASTER_ADDR:?set it to an address of node 0 that all nodes can reach}"
if ! [ "$NODE_RANK" -ge 0 ] || ! [ "$NODE_RANK" -lt "$NNODES" ]; then
  echo "NODE_RANK=$NODE_RANK must be at least 0 and below NNODES=$NNODES" >&2
  exit 2
fi
exec "${PYTHON:-python3}" -m torch.distributed.run --nnodes="$NNODES" --node-rank="$NODE_RANK" \
  --nproc-per-node="${NPROC_PER_NODE:-auto}" --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" \
  "${arguments[@]}"
