"""The learners with Gaussian classes: `lda`, `qda` and `gaussian_nb`."""
