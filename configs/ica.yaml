# Four waveforms, recovered from six sensors that each record a mixture of them.
input: example:signals
steps:
  - ica: {n_components: 4}
output: ../results/ica
