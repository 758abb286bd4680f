#!/bin/bash
# The driver of slurm.toml, as a small job that submits the workers' jobs:
#
#     export SOURCE=/data/models STORE=/archive/models.zarr REPORTS=$HOME/reports
#     sbatch configs/deploy/slurm.sbatch configs/slurm.toml
#
#SBATCH --job-name=tensorferry
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=14:00:00
# Two minutes before the limit, SIGTERM lets it save the report and cancel the workers' jobs.
#SBATCH --signal=B:TERM@120

exec tensorferry run "$@"
