"""Copies to scratch those files at URLs that cannot be read by ranges."""

import atexit
from pathlib import Path

from dimpipe.engine.session import current
from dimpipe.io.formats import ZARR, Format, companions
from dimpipe.storage.paths import AnyPath, is_http, is_remote, reaching, remove
from dimpipe.storage.ranges import forget_blocks
from dimpipe.storage.remote import side_by_side
from dimpipe.storage.scratch import scratch_folder

_PARTIAL_CONTENT = 206


def readable(files: list[tuple[AnyPath, Format]]) -> list[AnyPath]:
    """For each file, a path that its reader can open."""
    urls = {path: format for path, format in files if is_remote(path)}
    if not urls:
        return [path for path, _ in files]
    forget_blocks()
    urls = {url: format for url, format in urls.items() if format is not ZARR or _is_zipped(url)}
    servers = {url.parts[0]: url for url in urls if is_http(url) and urls[url].ranged}
    plain = {host for host, url in servers.items() if not _serves_ranges(url)}
    whole = [url for url, format in urls.items() if not format.ranged or url.parts[0] in plain]
    if not whole:
        return [path for path, _ in files]
    others = f" and {len(whole) - 1:,} more" if len(whole) > 1 else ""
    current().progress.say(f"copying {whole[0]}{others} to scratch")
    copies = copied([*whole, *(other for url in whole for other in companions(url))])
    return [copies.get(path, path) for path, _ in files]


def _is_zipped(store: AnyPath) -> bool:
    return store.suffix.lower() in (".zip", ".ozx")


def _serves_ranges(url: AnyPath) -> bool:
    """A plain web server sends the whole file, whatever part is asked for."""
    if not (size := url.stat().st_size):
        return False
    first_byte = {"Range": "bytes=0-0"}
    with reaching(url), url.fs.open(url.path, block_size=0, size=size, headers=first_byte) as file:
        return bool(file.r.status == _PARTIAL_CONTENT)


def copied(urls: list[AnyPath]) -> dict[AnyPath, Path]:
    """Copies that last until the process ends. They keep their folders, which may be labels."""
    scratch = scratch_folder(current().scratch)
    atexit.register(remove, scratch)
    copies = {url: _copy_of(scratch, url) for url in urls}

    def download(url: AnyPath) -> None:
        copies[url].parent.mkdir(parents=True, exist_ok=True)
        with reaching(url):
            url.fs.get_file(url.path, str(copies[url]))

    side_by_side(download, copies)
    return copies


def _copy_of(scratch: Path, url: AnyPath) -> Path:
    # A key may have ".." in it, which must not lead out of scratch.
    parts = ("%2E%2E" if part == ".." else part for part in str(url).split("://")[-1].split("/"))
    return scratch.joinpath(url.protocol, *parts)
