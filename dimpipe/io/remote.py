"""Copies to scratch those files at URLs that cannot be read by ranges."""

import atexit
from pathlib import Path

from dimpipe.engine.session import current
from dimpipe.io.formats import ZARR, Format, companions
from dimpipe.storage.paths import AnyPath, is_http, is_remote, reaching, remove
from dimpipe.storage.ranges import forget_blocks
from dimpipe.storage.remote import map_requests
from dimpipe.storage.scratch import scratch_folder

_PARTIAL_CONTENT = 206


def local_copies(files: dict[AnyPath, Format]) -> dict[AnyPath, Path]:
    """A copy of each remote file that its reader cannot open where it is."""
    urls = {path: format for path, format in files.items() if is_remote(path)}
    if not urls:
        return {}
    forget_blocks()
    urls = {url: format for url, format in urls.items() if format is not ZARR or _is_zipped(url)}
    servers = {url.parts[0]: url for url in urls if is_http(url) and urls[url].ranged}
    plain = {host for host, url in servers.items() if not _serves_ranges(url)}
    whole = [url for url, format in urls.items() if not format.ranged or url.parts[0] in plain]
    if not whole:
        return {}
    others = f" and {len(whole) - 1:,} more" if len(whole) > 1 else ""
    current().progress.say(f"copying {whole[0]}{others} to scratch")
    return copied([*whole, *(other for url in whole for other in companions(url))])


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

    map_requests(download, copies)
    return copies


def _copy_of(scratch: Path, url: AnyPath) -> Path:
    # A key may have ".." in it, which must not lead out of scratch.
    parts = ("%2E%2E" if part == ".." else part for part in str(url).split("://")[-1].split("/"))
    return scratch.joinpath(url.protocol, *parts)
