"""Without an extra, what needs it names the install command, and the rest is read."""

import subprocess
import sys

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import tifffile

WITHOUT_CODECS = """
import sys
sys.modules["imagecodecs"] = sys.modules["hdf5plugin"] = None
import dimpipe
for name in sys.argv[1:]:
    try:
        print(dimpipe.read(name).to_numpy().sum())
    except dimpipe.DimpipeError as error:
        print(error)
"""


def test_only_rare_encodings_need_the_codecs(tmp_path, monkeypatch):
    # Importing netCDF4 sets this to its own filters, which the child would then find.
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)
    hdf5plugin.register(force=True)
    image = np.arange(60, dtype="u2").reshape(4, 5, 3)
    imagecodecs.imwrite(tmp_path / "deep.png", image)
    for compression in ("lzw", "zlib", "packbits"):
        tifffile.imwrite(tmp_path / f"{compression}.tif", image, compression=compression)
    for name, options in {"zstd": hdf5plugin.Zstd(), "gzip": {"compression": "gzip"}}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            part = file.create_dataset("X", data=image.reshape(20, 3), **options)
            layout = h5py.VirtualLayout(part.shape, part.dtype)
            layout[:] = h5py.VirtualSource(part)
        with h5py.File(tmp_path / f"virtual-{name}.h5", "w") as file:
            file.create_virtual_dataset("X", layout)
    plain = ["zlib.tif", "packbits.tif", "gzip.h5", "virtual-gzip.h5"]
    rare = ["deep.png", "lzw.tif", "zstd.h5", "virtual-zstd.h5"]
    command = [sys.executable, "-c", WITHOUT_CODECS, *plain, *rare]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert list(map(float, lines[:4])) == [image.sum()] * 4
    for name, line in zip(rare, lines[4:], strict=True):
        assert name in line and line.endswith('pip install "dimpipe[codecs]"')
