"""Copies the files at URLs to scratch, for the formats that are not read in place."""

import atexit
from pathlib import Path

from dimpipe.engine.session import current
from dimpipe.io.formats import is_store
from dimpipe.io.genotypes.plink import name_files
from dimpipe.io.lakes import DELTA_LOG, delta_roots
from dimpipe.storage.paths import AnyPath, is_http, is_remote, reaching, remove
from dimpipe.storage.scratch import scratch_folder


def readable_paths(paths: list[AnyPath]) -> list[AnyPath]:
    """Paths that readers can open. The copies last until the process ends.

    They keep their folders, whose names are labels or keys, and the log of their Delta table.
    PLINK's `.bed` comes with its `.bim` and `.fam`.
    """
    urls = [path for path in paths if is_remote(path) and not is_store(path)]
    if not urls:
        return paths
    logs = {root / DELTA_LOG for root in delta_roots(urls).values() if root not in urls}
    beds = (url for url in urls if url.suffix.lower() == ".bed")
    tables = [file for bed in beds for file in name_files(bed)]
    scratch = scratch_folder(current().scratch)
    atexit.register(remove, scratch)
    others = f" and {len(urls) - 1:,} more" if len(urls) > 1 else ""
    current().progress.say(f"copying {urls[0]}{others} to scratch")
    for url in (*urls, *logs, *tables):
        with reaching(url):
            _download(url, scratch)
    copies = {url: _copy_of(scratch, url, url.path) for url in urls}
    return [copies.get(path, path) for path in paths]


def _download(url: AnyPath, scratch: Path) -> None:
    inside = [url.path] if _is_one_file(url) else url.fs.find(url.path)
    names = [name for name in inside if not name.endswith("/")]  # some tools mark folders so
    copies = [_copy_of(scratch, url, name) for name in names]
    for folder in {copy.parent for copy in copies}:
        folder.mkdir(parents=True, exist_ok=True)
    if names:
        url.fs.get(names, list(map(str, copies)))


def _is_one_file(url: AnyPath) -> bool:
    """Found without listing, for which a reader may have no right."""
    return bool(not url.is_dir() if is_http(url) else url.is_file())


def _copy_of(scratch: Path, url: AnyPath, name: str) -> Path:
    # A key may have ".." in it, which must not lead out of scratch.
    parts = ("%2E%2E" if part == ".." else part for part in name.split("://")[-1].split("/"))
    return scratch.joinpath(url.protocol, *parts)
