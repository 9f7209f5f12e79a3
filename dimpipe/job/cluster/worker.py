"""A worker of a cluster that dimpipe starts: encrypted, with one port and no web server.

It has no nanny, since whoever started it replaces it, and it ends when its scheduler does.
"""

import argparse
import asyncio
import gc
import os
from importlib import import_module
from typing import Any

KEY_FILE, CERTIFICATE_FILE = "key.pem", "certificate.pem"

# Dask's profiler and monitor take processor time from the work, and only a dashboard shows them.
SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",  # LAPACK can hold the GIL for a while
}


class WithoutHttp:
    """Keeps a Dask server from opening an HTTP port, as it does even without a dashboard."""

    def start_http_server(self, *arguments: Any, **keywords: Any) -> None:
        pass


async def _serve(options: argparse.Namespace) -> None:
    import dask
    from distributed import Security, Worker
    from distributed.comm import get_address_host
    from distributed.utils import get_ip

    # Import while the other workers start, so that the first task need not.
    import_module("dimpipe.base.pipeline")

    class WorkerWithoutHttp(WithoutHttp, Worker):
        pass

    certificate = os.path.join(options.keys, CERTIFICATE_FILE)
    security = Security(
        require_encryption=True,
        tls_ca_file=certificate,
        tls_worker_cert=certificate,
        tls_worker_key=os.path.join(options.keys, KEY_FILE),
    )
    dask.config.set(SETTINGS)
    # By default a worker listens on every network. Use only the one that leads to the scheduler.
    host = None if options.interface else get_ip(get_address_host(options.scheduler))
    # The budget is kept by the size of tasks, so Dask's spilling and pausing would only interfere.
    worker = await WorkerWithoutHttp(
        options.scheduler,
        name=options.name,
        nthreads=options.nthreads,
        memory_limit=0,
        host=host,
        interface=options.interface,
        security=security,
        death_timeout=options.death_timeout,
        local_directory=options.local_directory,
    )
    gc.freeze()  # so that the collector does not keep scanning the imported modules
    await worker.finished()
    os._exit(0)  # a normal exit would wait for any task that is still running


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    """dask-jobqueue adds flags of Dask's own worker, as a site's jobqueue.yaml tells it to.

    Those not named here are about memory, processes and keys, which dimpipe settles itself.
    """
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scheduler")
    parser.add_argument("--name", required=True)
    parser.add_argument("--nthreads", type=int, required=True)
    parser.add_argument("--keys", required=True)
    parser.add_argument("--death-timeout", default="60s")
    # A site may give these as variables, which some nodes leave empty.
    parser.add_argument("--interface", nargs="?")
    parser.add_argument("--local-directory", nargs="?")
    return parser.parse_known_args(arguments)[0]


def main() -> None:
    # One BLAS thread for each task. BLAS reads these when it is first imported.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    asyncio.run(_serve(parse()))


if __name__ == "__main__":
    main()
