import pytest
from fsspec.implementations.memory import MemoryFileSystem

import dimpipe
from dimpipe import DimpipeError
from dimpipe.storage import paths as places

SECRET = "a-secret-that-must-not-leak"
QUOTED = f'no answer from "http://me:{SECRET}@127.0.0.1/x?Signature={SECRET}" in time'


@pytest.mark.parametrize("url", [f"memory://me:{SECRET}@lab/x", f"memory://lab/x?token={SECRET}"])
@pytest.mark.parametrize("call", [["inspect"], ["export", "rows.csv"], ["convert", "x.zarr"]])
def test_no_command_repeats_a_secret_in_a_url(command, url, call):
    printed = command(call[0], url, *call[1:])
    assert printed.status == 2 and "may not hold a password" in " ".join(printed.err.split())
    assert SECRET not in "".join((printed.out + printed.err).split())


@pytest.mark.parametrize(
    ("failing", "name"),
    [("info", "x.csv"), ("get_file", "x.xlsx"), ("cat_file", "x.zarr")],
)
def test_a_secret_that_a_storage_library_quotes_is_not_passed_on(monkeypatch, failing, name):
    def fail(*arguments, **options):
        raise OSError(QUOTED)

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    MemoryFileSystem().pipe(
        {"/lab/x.csv": b"a\n1\n", "/lab/x.xlsx": b"PK", "/lab/x.zarr/zarr.json": b"{}"}
    )
    monkeypatch.setattr(places, "_PAUSES", (0,))
    monkeypatch.setattr(MemoryFileSystem, failing, fail)
    with pytest.raises((DimpipeError, ConnectionError), match='1/x" in time') as raised:
        dimpipe.read(f"memory://lab/{name}")
    assert SECRET not in str(raised.getrepr(style="native"))
