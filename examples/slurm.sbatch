#!/bin/bash
# Runs a program as eight processes, four on each of two nodes, and restarts it after a failure:
#
#     sbatch examples/slurm.sbatch train.py --steps 1000
#
# SLURM's output file shows process 0, and logs/JOB_ID/ gets a file for each process.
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

# One launcher on each node.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  weft-run -n 4 --hosts auto --max-restarts 2 --log-dir "logs/$SLURM_JOB_ID" --show 0 "$@"
