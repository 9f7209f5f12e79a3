# Common factors behind 13 measurements of wines, printed as a table of loadings.
input: example:wine
steps:
  - factor_analysis:
      n_components: 3
      rotation: varimax         # promax and oblimin let the factors correlate
output: ../results/factor_analysis
