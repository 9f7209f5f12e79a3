# One file like this serves every job at a site. "dimpipe plan" shows the script that it gives.
cluster:
  slurm:
    queue: batch
    workers: 8
    cores: 16
    walltime: 12:00:00
    # account: my-lab
    # interface: ib0
    # prologue: [module load python]
