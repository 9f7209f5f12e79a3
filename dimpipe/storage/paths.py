"""Local paths and URLs alike. A URL is opened by fsspec, with its usual chain of credentials."""

import asyncio
import errno
import os
import re
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import fsspec
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from dimpipe.errors import DimpipeError, JobError, needs_extra
from dimpipe.params import NO_SECRETS, SECRET_IN_URL
from dimpipe.storage.zarr.staged import STAGES, StagedStore

AnyPath: TypeAlias = Any  # a `Path`, or a `UPath`, which has the same methods
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
"""The files that describe a Zarr array or group. Each has one of the first three."""

UPLOAD_PART = 2**25
"""S3 takes 10,000 parts, and so files of up to 335 GB."""

# Seconds to wait before each retry. The storage libraries retry some faults themselves first.
_PAUSES = (0.2, 1, 5, 15)
# To S3, from one process. botocore allows only 10.
_CONNECTIONS = 64
_LOGIN, _QUERY = re.compile(r"(?<=://)[^\s/]*@"), re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def as_path(path: Any) -> AnyPath:
    if is_remote(found := unchecked_path(path)):
        with reaching(found), suppress(FileNotFoundError):
            found.fs.info(found.path)
    return found


def unchecked_path(path: Any) -> AnyPath:
    """`as_path`, without asking whether the store can be reached."""
    path = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    if "://" not in path:
        return Path(path)
    if SECRET_IN_URL.search(path):
        raise JobError(f"{path.partition('://')[0]}://...: {NO_SECRETS}")
    try:
        from upath import UPath

        # Workers and other runs change the store, so a cached listing would be stale.
        remote = UPath(path.rstrip("/"), use_listings_cache=False)
        local = remote.fs.protocol in ("file", ("file", "local"))
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(path.partition("://")[0])
        if extra and isinstance(error, ImportError):
            raise JobError(needs_extra(path, extra)) from None
        raise JobError(
            f"{path} cannot be opened ({without_secrets(error)}). Check the address, or install "
            "the fsspec package for its store."
        ) from None
    return Path(remote.path) if local else remote


def filesystem(url: str) -> Any:
    """The fsspec file system of a URL. Never pickle it: it holds any configured credentials."""
    return fsspec.url_to_fs(url, **_options(url))[0]


def _options(url: str) -> dict[str, Any]:
    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith(("s3://", "s3a://")):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **configured}
        options["max_concurrency"] = 1  # or s3fs asks for an object's size before each GET
    return options


@contextmanager
def reaching(url: AnyPath) -> Iterator[None]:
    """Report any error inside as a failure to reach this URL."""
    try:
        yield
    except DimpipeError:
        raise
    except Exception as error:  # each storage library has errors of its own
        if _is_refusal(error):
            raise JobError(f"{url}: {_refused(error)}.") from None
        raise JobError(
            f"{url} cannot be reached ({without_secrets(error)}). Check the URL, the endpoint and "
            "the credentials."
        ) from None


def check_access(url: AnyPath) -> None:
    """Refuse a URL that is withheld. For a web server, fsspec calls that absent."""
    try:
        url.fs.info(url.path)
    except FileNotFoundError as error:
        if _is_refusal(error):
            raise JobError(f"{url}: {_refused(error)}.") from None


def _is_refusal(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    return isinstance(cause, PermissionError) or getattr(cause, "status", 0) in (401, 403)


def _refused(error: BaseException) -> str:
    return (
        f"access was refused ({without_secrets(error.__cause__ or error)}). Check the address and "
        "the credentials, and ask the owner for the right to read it, or to write an output. A "
        "folder, a pattern or a Zarr store also needs the right to list (s3:ListBucket)"
    )


def without_secrets(message: object) -> str:
    """The message without the logins and queries of its URLs, which may hold credentials."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", str(message)))


def is_remote(path: AnyPath) -> bool:
    return not isinstance(path, Path)


def is_http(path: AnyPath) -> bool:
    """Whether it is on a web server, which may have files but no folders to list."""
    return is_remote(path) and path.protocol in ("http", "https")


def zarr_metadata(path: AnyPath) -> AnyPath | None:
    """The file that makes this folder a Zarr array or group, if there is one."""
    return next((file for name in ZARR_METADATA[:3] if (file := path / name).is_file()), None)


def overlap(one: AnyPath, other: AnyPath) -> bool:
    """Whether either is, or lies inside, the other."""
    spelled = (str(at) if is_remote(at) else at.resolve().as_posix() for at in (one, other))
    shorter, longer = sorted((f"{text.rstrip('/')}/" for text in spelled), key=len)
    return longer.startswith(shorter)


def keys_under(folder: AnyPath) -> list[str]:
    """The names of all the objects under a URL, from there."""
    start = f"{folder.path.rstrip('/')}/"
    with reaching(folder):
        names = folder.fs.find(start)
    return [name.removeprefix(start) for name in names if name.startswith(start) and name != start]


def names_in(folder: AnyPath) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()


def make_folder(folder: AnyPath) -> None:
    """Create a local folder. An object store needs none, and asking could create a bucket."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def remove(path: AnyPath) -> None:
    """Remove a file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            path.fs.rm(path.path, recursive=True)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_keys(folder: AnyPath, keys: Iterable[str]) -> None:
    """Remove objects under a URL, in as few requests as the store allows."""
    if names := [f"{folder.path}/{key}" for key in keys]:
        with reaching(folder), suppress(FileNotFoundError):
            folder.fs.rm(names)


def write_whole(path: AnyPath, write: Callable[[Any], object]) -> None:
    """Write a file atomically: locally by renaming it, while an object store always does."""
    draft = path if is_remote(path) else path.with_name(f".{path.name}.partial")
    with draft.open("wb") as file:
        write(file)
    if draft is not path:
        draft.replace(path)


@contextmanager
def uploading(url: AnyPath) -> Iterator[Any]:
    """A file that is sent in parts. After an error fsspec would commit the parts so far."""
    file = url.fs.open(url.path, "wb", block_size=UPLOAD_PART, autocommit=False)
    try:
        with file:
            yield file
    except BaseException:
        file.discard()
        raise
    file.commit()


def zarr_store(path: AnyPath, *, read_only: bool = False) -> Any:
    """A store that any worker can open, whatever its working directory."""
    if is_remote(path):
        return _remote_store(str(path), read_only)
    local = LocalStore(path.absolute(), read_only=read_only)
    for folder, stage in STAGES.copy().items():
        if path.is_relative_to(folder):
            inside = path.relative_to(folder).parts
            if inside and inside[0] in stage.taken:
                raise JobError(f"{stage.url}/{inside[0]} was not written by dimpipe. Move it away.")
            urls = ("/".join([root, *inside]) for root in (stage.url, stage.saved))
            remote, saved = (_remote_store(url, read_only) for url in urls)
            return StagedStore(local, remote, saved, stage)
    return local


async def _store_at(url: str, read_only: bool) -> Any:
    """Runs on Zarr's own thread, or fsspec would make a new client for each thread that asks."""
    wrapper = Served if url.startswith(("http://", "https://")) else _Retrying
    return wrapper(FsspecStore.from_url(url, _options(url), read_only=read_only))


def _remote_store(url: str, read_only: bool) -> Any:
    return sync(_store_at(url, read_only))


class _Retrying(WrapperStore[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A worker finds credentials of its own, so only the URL is sent."""
        return _remote_store, (str(self), self.read_only)

    async def get(self, key: str, *arguments: Any, **options: Any) -> Any:
        return await with_retries(self._url(key), self._store.get, key, *arguments, **options)

    async def set(self, key: str, *arguments: Any, **options: Any) -> None:
        await with_retries(self._url(key), self._store.set, key, *arguments, **options)

    def __str__(self) -> str:
        return self._url("").rstrip("/")

    def _url(self, key: str) -> str:
        return str(self._store.fs.unstrip_protocol(f"{self._store.path}/{key}"))


class Served(_Retrying):
    """A store on a web server. One that lists nothing may answer 403 for what it does not have."""

    async def get(self, key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().get(key, *arguments, **options)
        except PermissionError:
            if key.endswith(ZARR_METADATA):
                return None
            raise  # a chunk that is withheld must never pass for the fill value

    async def exists(self, key: str) -> bool:
        # fsspec also answers no if the server fails, so a no is checked.
        found = await self._store.exists(key)
        return found or await self.get(key, default_buffer_prototype()) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        async def names() -> set[str]:
            return {name.rstrip("/") async for name in self._store.list_dir(prefix)}

        with suppress(PermissionError):
            for name in await with_retries(self._url(prefix), names):
                yield name


async def with_retries(
    url: str, request: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any
) -> Any:
    pauses = iter(_PAUSES)
    while True:
        try:
            return await request(*arguments, **options)
        except FileNotFoundError:
            raise
        except Exception as error:  # each storage library has errors of its own
            if _is_refusal(error):
                raise PermissionError(errno.EACCES, _refused(error), url) from None
            if (pause := next(pauses, None)) is None:
                cause = without_secrets(f"{type(error).__name__}: {error}")
                advice = f"{url} cannot be reached ({cause}). Check the network, and run again"
                raise ConnectionError(errno.EIO, advice) from None
        await asyncio.sleep(pause)
