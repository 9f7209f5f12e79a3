# Faces recognised by their nearest neighbour among Fisherfaces (Belhumeur, Hespanha and Kriegman,
# 1997). `python -m workflows.faces PATH` fills in the input and the sizes.
steps:
  - pca: {n_components: 105}
  - lda
sweep:
  lda.n_components: {from: 1, to: 14}
evaluate:
  learner: {knn: {n_neighbors: 1}}
  test: {per_class: 3}
