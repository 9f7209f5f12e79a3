"""What the formats of genotypes share: the table of variants, and their names."""

from collections import Counter

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.data.variants import FIELDS, UNKNOWN
from dimpipe.io.columns import refuse_transpose, select_from_annotated
from dimpipe.io.request import Request
from dimpipe.storage.source import Source

BYTES_PER_VARIANT = 500
"""Memory while the variants are read or matched."""
# What stays of that beside the name: the id, the position and the codes of categories.
_KEPT_PER_VARIANT = 100


def variant_table(
    ids: Array, chromosomes: Array, positions: Array, counted: Array, other: Array
) -> Annotations:
    """The `var` by which variants are matched."""
    columns = [
        Annotation(np.where(ids == "", UNKNOWN, ids)),
        _category(chromosomes.tolist()),
        Annotation(positions.astype(np.int64)),
        *(_category(_known(alleles).tolist()) for alleles in (counted, other)),
    ]
    return Annotations(dict(zip(FIELDS, columns, strict=True)))


def _known(alleles: Array) -> Array:
    """PLINK 1 writes 0 for an allele that it has not seen."""
    return np.where((alleles == "") | (alleles == "0"), UNKNOWN, alleles)


def _category(texts: list[str]) -> Annotation:
    """Levels in the order in which they appear, which keeps chromosome 2 before 10."""
    return Annotation.category(texts, dict.fromkeys(texts))


def variant_names(var: Annotations) -> Array:
    """Each id, with the locus and alleles in place of none, or added to one that is repeated."""
    ids, *rest = (var[field].decoded() for field in FIELDS)
    names, counts = ids.copy(), Counter(ids.tolist())
    for at in [at for at, one in enumerate(ids.tolist()) if one == UNKNOWN or counts[one] > 1]:
        chromosome, position, counted, other = (values[at] for values in rest)
        described = f"{chromosome}:{position}:{other}:{counted}"
        names[at] = described if ids[at] == UNKNOWN else f"{ids[at]}:{described}"
    return names


def genotypes(
    source: Source, ids: Array, names: Array, obs: Annotations, var: Annotations, request: Request
) -> Dataset:
    refuse_transpose(source.name, request)
    source.reader_bytes += _KEPT_PER_VARIANT * source.shape[1]
    data = Dataset(source, names, ids, source_obs=obs, var=var, own_obs=tuple(obs))
    return select_from_annotated(data, request)
