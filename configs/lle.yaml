# Unrolls a swiss roll by aligning its tangent planes.
input: example:swiss_roll
steps:
  - lle: {n_components: 2, method: ltsa}   # or standard
output: ../results/lle
