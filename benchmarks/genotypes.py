"""Generated genotypes in PLINK's format, for the benchmarks and for `workflows/genotypes`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

MISSING = 3
_CONTINENTS, _CONTINENT_FST, _POPULATION_FST = 5, 0.1, (0.002, 0.02)
_MISSING_RATE, _LINKED_SHARE = 0.01, 0.25
_CALLS_AT_ONCE = 2**21


def allele_counts(samples: int, variants: int, populations: int) -> Iterator[np.ndarray]:
    """Bands of variants x samples. Sample i is of population `i % populations`.

    Frequencies drift from an ancestor to continents, and from those to populations (Balding and
    Nichols, 1995). Some variants are linked to the one before, and some are poorly called.
    """
    random = np.random.default_rng(0)
    population = np.arange(samples) % populations
    fst = np.geomspace(*_POPULATION_FST, populations)

    def drifted(frequency: np.ndarray, fst: np.ndarray | float) -> np.ndarray:
        p, size = np.clip(frequency, 1e-6, 1 - 1e-6), (1 - fst) / fst
        return random.beta(p * size, (1 - p) * size)

    step = max(_CALLS_AT_ONCE // samples, 1)
    for start in range(0, variants, step):
        count = min(step, variants - start)
        # Linked variants have one history and the same haplotypes, but drift apart at the end.
        origin = np.maximum.accumulate(np.arange(count) * (random.random(count) > _LINKED_SHARE))
        ancestral = random.uniform(0.02, 0.5, (count, 1)).repeat(_CONTINENTS, axis=1)
        continental = drifted(ancestral, _CONTINENT_FST)[origin]
        local = drifted(continental[:, np.arange(populations) % _CONTINENTS], fst)
        draws = random.random((3, count, samples), np.float32)
        alleles = draws[:2, origin] < local.astype(np.float32)[:, population]
        counts = alleles.sum(axis=0, dtype=np.uint8)
        counts[draws[2] < random.exponential(_MISSING_RATE, (count, 1))] = MISSING
        yield counts


def write_bed(path: Path, samples: int, variants: int, populations: int = 26) -> None:
    """A `.bed` with its `.bim` and `.fam`. Each sample's family is its population."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codes = np.array([3, 2, 0, 1], np.uint8)
    with path.open("wb") as bed:
        bed.write(b"\x6c\x1b\x01")
        for counts in allele_counts(samples, variants, populations):
            bits = np.pad(codes[counts], [(0, 0), (0, -samples % 4)])
            bed.write(sum(bits[:, at::4] << 2 * at for at in range(4)).tobytes())
    bim = (
        f"{1 + 22 * at // variants}\trs{at}\t0\t{1 + 1000 * at}\tA\tG\n" for at in range(variants)
    )
    fam = (f"pop{at % populations} person{at} 0 0 {1 + at % 2} -9\n" for at in range(samples))
    path.with_suffix(".bim").write_text("".join(bim))
    path.with_suffix(".fam").write_text("".join(fam))
