"""Matches genetic variants by id and allele, since a count means nothing without its allele."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing
from dimpipe.storage.calls import flipped
from dimpipe.units import counted

FIELDS = ("variant_id", "chromosome", "position", "counted_allele", "other_allele")
"""The `var` of genotypes. Stores that are not diploid add `ploidy`."""
UNKNOWN = "."
"""An id that a variant lacks, or an allele that no sample has."""
_OWN_COMPLEMENTS = ({"A", "T"}, {"C", "G"})

Var = Mapping[str, Annotation]


class Variant(NamedTuple):
    id: str
    chromosome: str
    position: int
    counted: str
    other: str

    @property
    def locus(self) -> str:
        return f"{self.chromosome.removeprefix('chr')}:{self.position}"

    @property
    def name(self) -> str:
        return self.locus if self.id == UNKNOWN else self.id

    @property
    def alleles(self) -> str:
        return f"{self.counted}/{self.other}"

    def agrees(self, counted: str, other: str) -> bool:
        """Whether it has these alleles. A file in which one never occurs may not know it."""
        if self.counted == counted and self.other == other:
            return True
        if UNKNOWN in (self.counted, counted):
            return self.other == other or UNKNOWN in (self.other, other)
        return self.counted == counted and UNKNOWN in (self.other, other)


def are_variants(var: Var) -> bool:
    return all(field in var for field in FIELDS)


def _variants(fields: list[Array]) -> list[Variant]:
    return list(map(Variant, *(values.tolist() for values in fields)))


def ploidy_of(var: Var) -> int:
    return int(next(filter(None, var["ploidy"].decoded()))) if "ploidy" in var else 2


def like_variants(data: Dataset, wanted: Var, names: Array, owner: str) -> Dataset:
    """The same columns; but those that are `wanted` take their names, and count their alleles."""
    if data.columns is None or not (are_variants(data.var) and are_variants(wanted)):
        return data
    if ploidy_of(data.var) != ploidy_of(wanted):
        raise DataError(
            f"{data.name} has a ploidy of {ploidy_of(data.var)}, and {owner} of "
            f"{ploidy_of(wanted)}. Call the genotypes of both in one way."
        )
    ours, theirs = ([var[field].decoded() for field in FIELDS] for var in (data.var, wanted))
    if all(map(np.array_equal, ours, theirs)):
        return replace(data, columns=names)
    found = _variants(ours)
    matched, positions, swaps = _Matching(data.name, found, owner).of(_variants(theirs)).T
    if len(swapped := positions[swaps == 1]):
        data = _flipped(data, swapped, [found[at] for at in swapped], owner)

    def updated(own: Array, other: Array) -> Array:
        values = own.copy()
        values[positions] = other[matched]
        return values

    fields = dict(zip(FIELDS, map(Annotation, map(updated, ours, theirs)), strict=True))
    assert data.columns is not None
    return replace(data, columns=updated(data.columns, names), var=data.var | Annotations(fields))


def _flipped(data: Dataset, swapped: Array, variants: list[Variant], owner: str) -> Dataset:
    notice = f"{data.name}: {counted(len(variants), 'variant')} flipped, to count as {owner} does."
    if ambiguous := sum({one.counted, one.other} in _OWN_COMPLEMENTS for one in variants):
        notice += f" Of these, {ambiguous:,} with A/T or C/G could instead be on the other strand."
    if not data.has_stored_values or data.sparse:
        raise DataError(
            f"{data.name}: {listing(one.name for one in variants)} count the other allele than in "
            f"{owner}, and are no longer plain counts to flip. Give the file of genotypes itself."
        )
    mask = np.zeros(data.source.shape[1], bool)
    mask[data.stored_columns()[swapped]] = True
    source = flipped(data.source, mask, ploidy_of(data.var))
    return replace(data, source=source, moments=None).with_notices(notice)


@dataclass
class _Matching:
    """Finds variants among those of a file: by id, or by locus if either side has none."""

    name: str
    found: list[Variant]
    owner: str

    def __post_init__(self) -> None:
        self._by_id: dict[str, list[int]] = defaultdict(list)
        self._by_locus: dict[str, list[int]] = defaultdict(list)
        for at, variant in enumerate(self.found):
            if variant.id is None:  # an outer join has made it up, of gaps
                continue
            self._by_id[variant.id].append(at)
            self._by_locus[variant.locus].append(at)

    def of(self, wanted: list[Variant]) -> Array:
        """For each that is found: its two positions, and whether its alleles are swapped."""
        repeats = Counter(variant.id for variant in wanted)
        unfit, unclear, matches = [], [], []
        for number, variant in enumerate(wanted):
            candidates = self._candidates(variant, repeated=repeats[variant.id] > 1)
            fitting = self._fitting(variant, candidates)
            unnamed = variant.id == UNKNOWN or repeats[variant.id] > 1
            if len(fitting) > 1 or (unnamed and not variant.position):
                unclear.append(variant.name)
            elif fitting:
                matches.append((number, *fitting[0]))
            else:
                unfit += [(variant, at) for at in candidates]
        uses = Counter(at for _, at, _ in matches)
        # A variant is only absent if what lies at its locus is another of those wanted.
        differing = [
            f"{variant.name}: {self.found[at].alleles} for {variant.alleles}"
            for variant, at in unfit
            if at not in uses
        ]
        unclear += [self.found[at].name for at, count in uses.items() if count > 1]
        if differing or unclear:
            raise self._mismatch(differing, list(dict.fromkeys(unclear)))
        return np.array(matches, np.intp).reshape(-1, 3)

    def _candidates(self, variant: Variant, *, repeated: bool) -> list[int]:
        # Position 0 stands for an unknown one, which says nothing of which variant this is.
        here = self._by_locus.get(variant.locus, []) if variant.position else []
        if variant.id == UNKNOWN:
            return here
        named = self._by_id.get(variant.id, [])
        if len(named) == 1 and not repeated:
            return named
        return [at for at in here if self.found[at].id in (variant.id, UNKNOWN)]

    def _fitting(self, variant: Variant, candidates: list[int]) -> list[tuple[int, bool]]:
        """The candidates that have the variant's alleles, and whether each has them swapped."""
        fitting = []
        for at in candidates:
            one = self.found[at]
            # At one locus, A/AT and AT/A may be a deletion and an insertion. Only an id can tell.
            same_variant = len(one.counted) == len(one.other) or one.id == variant.id != UNKNOWN
            if variant.agrees(one.counted, one.other):
                fitting.append((at, False))
            elif same_variant and variant.agrees(one.other, one.counted):
                fitting.append((at, True))
        exact = [(at, False) for at in candidates if self.found[at].alleles == variant.alleles]
        return exact or fitting

    def _mismatch(self, differing: list[str], unclear: list[str]) -> DataError:
        faults = [
            (differing, "with other alleles", "Put both on one strand, or fit without them"),
            (unclear, "that cannot be told apart", "Give each variant an id of its own"),
        ]
        parts = [
            f"{len(names):,} {fault}: {listing(names)}. {remedy}."
            for names, fault, remedy in faults
            if names
        ]
        return DataError(
            f"{self.name} does not match the variants of {self.owner}. {' '.join(parts)}"
        )
