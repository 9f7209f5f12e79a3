#!/usr/bin/env bash
# Submit from this folder, with dimpipe on the PATH: sbatch run.sh
# This small job leads the run, and submits the workers itself. If it reaches its time limit,
# submit it again: the run carries on from where it stopped.
#SBATCH --job-name=dimpipe
#SBATCH --cpus-per-task=2
#SBATCH --mem=16G
#SBATCH --time=24:00:00
#SBATCH --output=dimpipe-%j.log
#SBATCH --signal=B:TERM@60

# With exec, the signal reaches dimpipe, which saves its place and cancels its workers.
exec dimpipe run job.yaml --cluster site.yaml "$@"
