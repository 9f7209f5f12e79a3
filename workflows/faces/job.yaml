# Faces recognised by their nearest neighbour among eigenfaces (Turk and Pentland, 1991).
# `python -m workflows.faces PATH` fills in the input.
steps: [pca]
sweep:
  pca.n_components: {from: 1, to: 100}
evaluate:
  learner: {knn: {n_neighbors: 1}}
  test: {per_class: 3}
