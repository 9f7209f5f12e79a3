"""Genotypes, as counts of an allele: PLINK's `.bed`, and VCF Zarr."""
