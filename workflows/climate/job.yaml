# The rotated modes of the anomalies of a field, north of the tropics.
# `python -m workflows.climate` generates the field, and fills in the paths.
input:
  path: data/tas_*.nc
  where: {time: {from: 1981}, lat: {from: 20}}
steps:
  - regress_out: [time.month, time]
  - weight: coslat
  - pca: {n_components: 6, rotation: varimax}
memory: 1GB
output: data/modes
