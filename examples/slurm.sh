#!/bin/bash
# One rank with one GPU on each of four machines. UNTRIED: it has never been run under Slurm.
#
#   cargo install --locked --path . --features mpi,cuda
#   sbatch examples/slurm.sh
#
#SBATCH --job-name=manynode
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00

# A job that runs out of time goes on from its last checkpoint when it is submitted again.
if [ -f runs/shakespeare/config.toml ]; then
    srun --mpi=pmix manynode resume runs/shakespeare
else
    srun --mpi=pmix manynode train examples/shakespeare.toml --nodes 4 --strategy diloco --out runs/shakespeare
fi
