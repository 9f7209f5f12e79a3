# Shortens text embeddings from 768 values to 128. `python -m workflows.embeddings` makes the shards.
input: {path: data/shards/*.parquet, id: id, keep: [source]}
steps:
  - pca: {n_components: 128}
output: data/result
memory: 1GB
