"""PLINK's `.bed` against bed-reader, and VCF Zarr as bio2zarr writes it."""

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from bed_reader import open_bed, to_bed
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from upath import UPath

import dimpipe
from dimpipe import DimpipeError
from dimpipe.arrays.core import Workspace
from dimpipe.engine import access, persist
from dimpipe.engine.memory import Footprint
from dimpipe.engine.session import using
from dimpipe.io.genotypes import plink
from dimpipe.storage.calls import narrow_form
from dimpipe.storage.source import Axis, Tile
from dimpipe.units import MB

_random = np.random.default_rng(0)
G = _random.binomial(2, np.linspace(0.2, 0.6, 12), (37, 12)).astype(np.float32)
G[_random.random(G.shape) < 0.05] = np.nan
# Id, position, counted allele and other allele. Some ids are absent, and one is repeated.
VARIANTS = [(f"rs{at}", 100 + at, "A", "G") for at in range(6)]
VARIANTS += [(".", 200, "C", "T"), (".", 201, "C", "T"), (".", 201, "G", "T")]
VARIANTS += [("rs9", 300, "A", "C"), ("rs9", 300, "G", "C"), (".", 400, "AT", "A")]
STEPS = ["impute", {"pca": {"n_components": 3}}]


def write_bed(path, counts=G, variants=VARIANTS, **samples):
    fields = ("sid", "bp_position", "allele_1", "allele_2")
    properties = dict(zip(fields, zip(*variants, strict=True), strict=True))
    to_bed(path, counts.copy(), properties | {"chromosome": ["1"] * len(variants)} | samples)
    return path


def write_store(path, calls, variants=VARIANTS, chunks=(5, 10, 2)):
    """VCF Zarr by its specification, for the tests that need no VCF."""
    ids, positions, counted, other = zip(*variants, strict=True)
    arrays = {
        "sample_id": np.array([f"s{at}" for at in range(calls.shape[1])], "T"),
        "contig_id": np.array(["chr1"], "T"),
        "variant_id": np.array(ids, "T"),
        "variant_contig": np.zeros(len(ids), np.int8),
        "variant_position": np.array(positions),
        "variant_allele": np.array([other, counted], "T").T,
    }
    root = zarr.create_group(path, zarr_format=2)
    for key, values in arrays.items():
        root.create_array(key, data=values, config={"write_empty_chunks": True})
    root.create_array("call_genotype", data=calls, chunks=chunks, fill_value=-1)
    return path


def as_calls(counts):
    calls = np.stack([counts.T > 1, counts.T > 0], axis=-1).astype(np.int8)
    calls[np.isnan(counts.T)] = -1
    return calls


def values(data):
    return data.allowing_missing().to_numpy()


def swapped(counts, variants, which):
    counts, variants = counts.copy(), list(variants)
    for at in which:
        name, position, counted, other = variants[at]
        counts[:, at], variants[at] = 2 - counts[:, at], (name, position, other, counted)
    return counts, variants


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genotypes")
    path = write_bed(folder / "train.bed")
    dimpipe.run({"input": str(path), "steps": STEPS, "output": str(folder / "model")})
    return folder / "model", dimpipe.read(folder / "model").to_numpy()


def test_a_bed_has_the_values_and_labels_that_bed_reader_finds(tmp_path):
    status, sex = np.resize(["1", "2", "2", "0", "-9"], 37), np.resize([1, 2, 0], 37)
    path = write_bed(tmp_path / "x.bed", pheno=status, sex=sex)
    data = dimpipe.read(path)
    with open_bed(path) as bed:
        assert_array_equal(values(data), bed.read())
        assert_array_equal(data.ids, bed.iid)
        assert_array_equal(data.var["variant_id"], bed.sid)
        assert_array_equal(data.var["position"], bed.bp_position)
        assert_array_equal(data.var["counted_allele"], bed.allele_1)
    assert data.obs["sex"].decoded()[:3].tolist() == ["male", "female", None]
    assert len(set(data.columns)) == 12
    assert data.columns[[0, 6, 9]].tolist() == ["rs0", "1:200:T:C", "rs9:1:300:C:A"]
    assert_array_equal(dimpipe.read(path, target="phenotype").target[:5], [1, 2, 2, np.nan, np.nan])
    assert dimpipe.read(path, where={"position": {"from": 300}}).shape == (37, 3)


@pytest.mark.parametrize("record", [0, 100])
def test_any_tile_is_right_in_both_forms(tmp_path, monkeypatch, record):
    monkeypatch.setattr(plink, "_SHORT_RECORD", record)
    monkeypatch.setattr(plink, "_SLAB_BYTES", 16)
    paths = [write_bed(tmp_path / "x.bed", G[:, :11], VARIANTS[:11])]
    paths.append(write_store(tmp_path / "x.vcz", as_calls(G[:, :11]), VARIANTS[:11]))
    sources = [dimpipe.read(path).source for path in paths]

    def spans(length):
        ends = st.sets(st.integers(0, length), min_size=2, max_size=2)
        return ends.map(lambda pair: slice(*sorted(pair)))

    @given(spans(37), spans(11) | st.just(slice(0, 11)))
    def check(rows, columns):
        for source in sources:
            assert_array_equal(source.read(Tile(rows, columns), Workspace()), G[rows, columns])
            narrow = narrow_form(source).read(Tile(rows, columns), Workspace())
            assert narrow.dtype == np.int8
            assert_array_equal(narrow, np.nan_to_num(G, nan=-1)[rows, columns])

    check()


@pytest.mark.parametrize("kind", ["bed", "vcz"])
def test_new_samples_are_matched_by_id_and_allele(tmp_path, fitted, kind):
    model, scores = fitted
    counts, variants = swapped(G, VARIANTS, [1, 6, 8, 9])
    variants[2] = (".", *variants[2][1:])  # matched by its locus
    variants[3] = ("rs3", 5000, "A", "G")  # and this by its id, in another build
    order = np.random.default_rng(1).permutation(12)
    counts = np.column_stack([counts[:, order], G[:, 0]])
    variants = [*(variants[at] for at in order), ("rs0", 999, "T", "G")]
    if kind == "bed":
        path = write_bed(tmp_path / "new.bed", counts, variants)
    else:
        path = write_store(tmp_path / "new.vcz", as_calls(counts), variants)
    result = dimpipe.apply(model, path, tmp_path / "out")
    assert_allclose(dimpipe.read(tmp_path / "out").to_numpy(), scores, atol=1e-5)
    assert "4 variants flipped" in " ".join(result.manifest["notices"])
    in_python = dimpipe.load(model).transform(dimpipe.read(path))
    assert_allclose(in_python.to_numpy(), scores, atol=1e-5)


def test_an_allele_that_new_samples_lack_may_be_unknown(tmp_path):
    first = write_bed(tmp_path / "a.bed", G[:, :2], VARIANTS[:2])
    alone = [("rs0", 100, "0", "G"), ("rs1", 101, "0", "A")]
    second = write_bed(tmp_path / "b.bed", np.zeros((1, 2)), alone)
    assert values(dimpipe.read([first, second]))[-1].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("at", "variant", "message"),
    [
        (0, ("rs0", 100, "T", "C"), '1 with other alleles: "rs0: T/C for A/G"'),
        (0, ("rs77", 100, "A", "G"), 'lacks 1 of the 12 columns of the model: "rs0"'),
        (10, ("rs9", 300, "T", "C"), '1 with other alleles: "rs9: T/C for G/C"'),
        (8, (".", 201, "C", "T"), '1 that cannot be told apart: "1:201"'),
        (11, (".", 400, "A", "AT"), '1 with other alleles: "1:400: A/AT for AT/A"'),
    ],
)
def test_any_other_mismatch_is_named(tmp_path, fitted, at, variant, message):
    path = write_bed(tmp_path / "new.bed", G, [*VARIANTS[:at], variant, *VARIANTS[at + 1 :]])
    with pytest.raises(DimpipeError, match=message):
        dimpipe.apply(fitted[0], path, tmp_path / "out")


@pytest.mark.parametrize("options", [{}, {"columns": ["rs1", "rs2"]}, {"exclude": "rs0"}])
def test_stacked_files_count_the_alleles_of_the_first_and_stay_narrow(tmp_path, options):
    first = write_bed(tmp_path / "a.bed")
    counts, variants = swapped(G, VARIANTS, [1, 7])
    second = write_store(tmp_path / "b.vcz", as_calls(counts[:, ::-1]), variants[::-1])
    data, expected = (
        dimpipe.read([first, second], **options),
        values(dimpipe.read(first, **options)),
    )
    assert_array_equal(values(data), np.vstack([expected, expected]))
    assert narrow_form(data.source).dtype == np.int8


def test_converted_calls_stay_a_byte_each_and_keep_their_alleles(tmp_path, fitted):
    counts, variants = swapped(G, VARIANTS, [1])
    dimpipe.convert(write_bed(tmp_path / "x.bed", counts, variants), path := tmp_path / "x.zarr")
    assert zarr.open(path)["X"].dtype == np.int8
    assert_array_equal(xarray.open_zarr(path).X, counts)
    assert_array_equal(values(dimpipe.read(path)), counts)
    dimpipe.apply(fitted[0], path, tmp_path / "out")
    assert_allclose(dimpipe.read(tmp_path / "out").to_numpy(), fitted[1], atol=1e-5)


def test_an_outer_join_flips_too_and_leaves_absent_variants_missing(tmp_path, fitted):
    counts, variants = swapped(G, VARIANTS, [1, 7])
    fewer = write_bed(tmp_path / "a.bed", counts[:9, 1:10], variants[1:10])
    expected = np.full_like(G[:9], np.nan)
    expected[:, 1:10] = G[:9, 1:10]
    stacked = dimpipe.read([write_bed(tmp_path / "b.bed"), fewer], join="outer")
    assert_array_equal(values(stacked), np.vstack([G, expected]))
    assert narrow_form(stacked.source).dtype == np.int8
    dimpipe.apply(fitted[0], fewer, tmp_path / "out", {"input.join": "outer"})
    scores = dimpipe.load(fitted[0]).transform(expected)
    assert_allclose(dimpipe.read(tmp_path / "out").to_numpy(), scores, atol=1e-5)


def test_held_out_samples_are_flipped_before_they_are_scored(tmp_path):
    status = np.where(G[:, 1] > 0, "2", "1")
    train = write_bed(tmp_path / "train.bed", pheno=status)
    other = write_bed(tmp_path / "other.bed", *swapped(G, VARIANTS, range(6)), pheno=status)
    for test in (write_bed(tmp_path / "same.bed", pheno=status), other):
        job = {"input": {"path": str(train), "target": "phenotype"}, "steps": STEPS}
        output = str(tmp_path / test.stem)
        dimpipe.run(
            job | {"evaluate": {"test": job["input"] | {"path": str(test)}}, "output": output}
        )
    first, second = (pd.read_csv(tmp_path / one / "evaluation.csv") for one in ("same", "other"))
    assert_allclose(first["score"], second["score"], atol=1e-5)


def test_a_bed_is_found_in_a_folder_or_at_a_url(tmp_path):
    write_bed(tmp_path / "x.bed")
    for file in tmp_path.iterdir():
        UPath(f"memory://cohort/{file.name}").write_bytes(file.read_bytes())
    for path in (tmp_path, "memory://cohort/x.bed"):
        assert_array_equal(values(dimpipe.read(path)), G)


def test_another_store_with_ids_is_matched_by_them(tmp_path):
    store = xarray.Dataset(
        {
            "dosage": (("samples", "variants"), G[:3]),
            "sample_id": ("samples", np.array(list("abc"), object)),
            "variant_id": ("variants", np.array([f"rs{at}" for at in range(12)], object)),
        }
    )
    store.to_zarr(tmp_path / "a.zarr", zarr_format=2)
    store.isel(variants=slice(None, None, -1)).to_zarr(tmp_path / "b.zarr", zarr_format=2)
    data = dimpipe.read(tmp_path / "*.zarr")
    assert_array_equal(values(data), np.vstack([G[:3], G[:3]]))
    assert "".join(data.ids) == "abcabc"


def test_a_changed_bim_is_a_changed_input(tmp_path):
    job = {"input": str(write_bed(tmp_path / "x.bed")), "steps": STEPS}
    first = dimpipe.run(job | {"output": str(tmp_path / "a")})
    bim = tmp_path / "x.bim"
    bim.write_text(bim.read_text().replace("rs0", "rs100"))
    second = dimpipe.run(job | {"output": str(tmp_path / "b")})
    assert first.manifest["fingerprint"] != second.manifest["fingerprint"]


def test_caches_and_scratch_copies_hold_a_byte_for_each_call(tmp_path):
    counts = np.resize(G, (2000, 6001))
    variants = [(f"rs{at}", at + 1, "A", "G") for at in range(6001)]
    path = write_store(tmp_path / "x.vcz", as_calls(counts), variants, (500, 2000, 2))
    data = dimpipe.read(path)
    cached = persist.persist_source(data, access.access(data, Footprint(), Axis.COLUMNS))
    assert cached.source.resident_bytes == counts.size
    assert_array_equal(values(cached), counts)
    assert not persist.is_worth_persisting(data)
    with using(memory=90 * MB, reserved=0, scratch=tmp_path):
        assert access.access(data, Footprint()).scratch == counts.size
        copied = access.rechunked(data, Footprint(), Axis.ROWS)
    assert narrow_form(copied.source).dtype == np.int8
    assert copied.source.chunk_shape[0] < 2000
    assert_array_equal(values(copied), counts)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bed", lambda whole: whole[:-1], "122 bytes, but the 12 variants"),
        (".bed", lambda whole: b"chr1\t5\t9\n", "table of genomic regions"),
        (".bim", lambda whole: whole.replace(b"\tG\n", b"\n", 1), r"x.bim: .* row 1"),
        (".fam", None, "without x.fam"),
    ],
)
def test_a_set_that_does_not_fit_together_is_refused(tmp_path, suffix, change, message):
    file = write_bed(tmp_path / "x.bed").with_suffix(suffix)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(DimpipeError, match=message):
        dimpipe.read(tmp_path / "x.bed")


VCF = """##fileformat=VCFv4.2
##contig=<ID=X>
##INFO=<ID=DP,Number=1,Type=Integer,Description="">
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT ann bob cy
X 5 rs1 A G . PASS DP=7 GT:DP 0/1:3 1|1:4 ./.:.
X 6 . A T,C . PASS . GT:DP 0/2:5 1/2:6 ./1:7
X 7 rs3 C . . PASS DP=9 GT:DP 0/0:1 0/0:2 0/0:3
X 8 rs4 C T . PASS DP=2 GT:DP 1:1 0:2 0/1:3
""".replace(" ", "\t")


def test_a_store_from_bio2zarr_has_the_calls_of_its_vcf(tmp_path):
    pytest.importorskip("cyvcf2")
    convert = pytest.importorskip("bio2zarr.vcf").convert
    (tmp_path / "x.vcf").write_text(VCF)
    convert([tmp_path / "x.vcf"], path := tmp_path / "x.vcz", variants_chunk_size=2)
    data = dimpipe.read(path)
    assert_array_equal(values(data), [[1, 1, 0, 2], [2, 2, 0, 0], [np.nan, np.nan, 0, 1]])
    assert data.ids.tolist() == ["ann", "bob", "cy"]
    assert data.columns.tolist() == ["rs1", "X:6:A:C,T", "rs3", "rs4"]
    assert data.var["chromosome"].decoded().tolist() == ["X"] * 4
    assert data.var["variant_DP"].decoded().tolist() == [7, None, 9, 2]
    assert "at 1 variant, several alternate alleles" in data.notices[0]
    depths = dimpipe.read(path, array="call_DP")
    assert_array_equal(values(depths)[:, :2], [[3, 5], [4, 6], [np.nan, 7]])
    assert_array_equal(depths.columns, data.columns)


def test_tetraploids_are_flipped_within_four_and_never_matched_to_diploids(tmp_path):
    calls = np.random.default_rng(0).integers(0, 2, (2, 5, 4), dtype=np.int16)
    first = write_store(tmp_path / "a.vcz", calls, VARIANTS[:2], "auto")
    _, variants = swapped(G, VARIANTS[:2], [0, 1])
    second = write_store(tmp_path / "b.vcz", 1 - calls, variants, "auto")
    assert_array_equal(values(dimpipe.read([first, second])), np.tile(calls.sum(axis=2).T, (2, 1)))
    with pytest.raises(DimpipeError, match="ploidy of 2"):
        dimpipe.read([first, write_bed(tmp_path / "c.bed", G[:, :2], VARIANTS[:2])])


@pytest.mark.parametrize(
    ("name", "start", "option"),
    [("x.pgen", b"l\x1b\x10", "--pfile"), ("x.vcf.gz", b"\x1f\x8b\x08", "--vcf")],
)
def test_other_genotype_formats_are_sent_to_plink(tmp_path, name, start, option):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(DimpipeError, match=f"plink2 {option} ... --make-bed"):
        dimpipe.read(tmp_path / name)
