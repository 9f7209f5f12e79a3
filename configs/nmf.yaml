# Handwritten digits as sums of strokes: no component and no weight is negative.
input: example:digits
steps:
  - nmf:
      n_components: 12
      n_init: 3                 # keep the best of three starts
output: ../results/nmf
