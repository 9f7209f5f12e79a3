# The job says nothing of where it runs, so it also runs on a laptop: dimpipe run job.yaml
input: x.zarr           # put the path of your data here; every node must see it
steps:
  - standardize
  - pca: {n_components: 32}
output: results
memory: 16GB            # for each worker, and for the process that leads them
