#!/bin/bash
# Runs a program as eight processes, four on each of two nodes, and restarts it after a failure:
#
#     sbatch examples/slurm.sbatch train.py --steps 1000
#
# This script has not been run on a real SLURM cluster.
#
# weft-run is optional here. With --ntasks-per-node=4, `srun python "$@"` works too, because
# jax.distributed.initialize() reads SLURM's variables.

#SBATCH --job-name=weft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00

set -euo pipefail

# srun copies the environment to every node, which keeps the secret off command lines.
WEFT_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export WEFT_TOKEN

# One launcher on each node. They meet through a file, so the folder that the job was submitted
# from must be shared. The single quotes leave SLURM_NODEID for each node to expand.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
  exec weft-run -n 4 --max-restarts 2 \
    --hosts "$SLURM_JOB_NUM_NODES" --host-index "$SLURM_NODEID" \
    --rendezvous "file://$SLURM_SUBMIT_DIR/.weft-$SLURM_JOB_ID" \
    "$@"' weft-run "$@"
