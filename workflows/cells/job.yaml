# From each donor's counts to principal components and a UMAP, as Scanpy would find them.
# `python -m workflows.cells` generates the samples, and runs a copy of this beside them.
input: {path: samples/*.h5ad, join: inner, where: {pass_qc: true}, keep: [donor]}
steps:
  - filter_rows: {min_nonzero: 200, max_share: {MT-*: 0.1}}
  - filter_columns: {min_nonzero: 3}
  - normalize: {target_sum: median}
  - log1p
  - select_filter: {criterion: {seurat: {batch: donor}}, n_features: 2000}
  - standardize: {clip: 10}
  - pca: {n_components: 50}
  - umap
output: {path: results/cells, rows: [pca, umap]}
