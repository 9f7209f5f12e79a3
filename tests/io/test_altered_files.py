"""Cuts and alters files. Reading one gives a result or a named error, and soon."""

import faulthandler
import warnings

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from bed_reader import to_bed

import dimpipe
from dimpipe import DimpipeError
from dimpipe.engine.session import using
from dimpipe.units import GB

X = np.arange(24.0).reshape(6, 4) % 5
ALTERATIONS = 60
# What most often changes the meaning of a header, in text or in binary.
TOKENS = [b"\0", b"\xff", b"\n", b" ", b"\t", b"-", b"0", b"9", b",", b"'", b"{", b":", b"."]
TOKENS += [b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff", b"99999999999", b"9" * 25]


def netcdf(path):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 4)
        time = file.createVariable("time", "i", ("time",))
        time[:], time.units = np.arange(6), "days since 2000-01-01"
        values = file.createVariable("v", "h", ("time", "x"))
        values[:], values.scale_factor, values.missing_value = X, 0.5, -9


def text(*lines):
    return lambda path: path.write_text("".join(f"{line}\n" for line in lines))


def arff(rows):
    head = [*(f"@attribute v{at} numeric" for at in range(4)), "@attribute c {a,'b c'}"]
    return text("@relation r", *head, "@data", *rows)


def entries(row, between):
    return [f"{at}{between}{value}" for at, value in enumerate(row) if value]


WRITERS = {
    "x.bed": lambda path: to_bed(path, X % 3),
    "dense.arff": arff(",".join([*map(str, row), "'b c'"]) for row in X),
    "sparse.arff": arff("{" + ",".join(entries(row, " ")) + "}" for row in X),
    "x.svm": text(*(" ".join(["1", *entries(row, ":")]) for row in X)),
    "x.gct": text(
        "#1.3\n6\t4\t1\t1\nid\tsymbol\ta\tb\tc\td\ndose\tna\t1\t2\t3\t4",
        *("\t".join([f"g{at}", "s", *map(str, row)]) for at, row in enumerate(X)),
    ),
    "x.npy": lambda path: np.save(path, X),
    "x.npz": lambda path: np.savez(path, x=X, names=list("abcdef")),
    "packed.npz": lambda path: np.savez_compressed(path, x=X),
    "csc.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csc_array(X), False),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(X)),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, X),
    "x.nc": netcdf,
}


def altered(whole, random):
    # Half of the places are near the start, where the header is.
    at = int(random.integers(min(len(whole), random.choice([120, len(whole)]))))
    token = TOKENS[random.integers(len(TOKENS))]
    return [
        whole[:at],
        whole[:at] + whole[at + random.integers(1, 9) :],
        whole[:at] + token + whole[at:],
        whole[:at] + token + whole[at + len(token) :],
        whole[:at] + token + whole[at + len(token) :],
        whole[:at] + bytes([whole[at] ^ 1 << random.integers(8)]) + whole[at + 1 :],
    ][random.integers(6)]


@pytest.fixture
def no_hang():
    faulthandler.dump_traceback_later(120, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("name", WRITERS)
def test_an_altered_file_gives_a_result_or_a_named_error(name, tmp_path, no_hang):
    WRITERS[name](path := tmp_path / name)
    assert dimpipe.read(path).to_numpy().size == X.size
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file())
    random, refused = np.random.default_rng(0), 0
    for _ in range(ALTERATIONS):
        file = files[random.integers(len(files))]
        whole = file.read_bytes()
        file.write_bytes(altered(whole, random))
        try:
            with using(memory=1 * GB), warnings.catch_warnings(action="ignore"):
                data = dimpipe.read(path)
                # A sparse file may now claim a vast shape, and be right.
                if np.prod(data.shape, dtype=float) < 1e6:
                    assert data.to_numpy().shape == data.shape
        except DimpipeError as error:
            assert str(path.with_suffix("")) in str(error)
            refused += 1
        file.write_bytes(whole)
    assert refused
