"""What `export` and `convert` share: a draft of the output, the budget, scratch and any cluster."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dimpipe.engine.executor import capacity, current_client
from dimpipe.engine.session import using
from dimpipe.job.cluster.checks import SharedPaths
from dimpipe.job.cluster.config import ClusterSection, Queue, Running
from dimpipe.job.resources import Resources, cluster_resources, job_session
from dimpipe.result.atomic import atomic_path, work_folder
from dimpipe.storage.paths import AnyPath, is_remote


@contextmanager
def writing_output(
    path: AnyPath,
    inputs: list[AnyPath],
    memory: int | None,
    cluster: ClusterSection | None,
    *,
    shards: bool = False,
) -> Iterator[AnyPath]:
    """Yields the draft to write, as `atomic_path` does."""
    with ExitStack() as stack:
        draft = stack.enter_context(atomic_path(path, shards=shards))
        session = stack.enter_context(job_session(memory, cluster))
        work = work_folder(path).absolute()
        scratch = work / "scratch" if is_remote(work) else draft.parent
        stack.enter_context(scratch_in(scratch, cluster))
        if cluster is not None:
            from dimpipe.job.cluster.start import JobCluster

            paths = SharedPaths([source.absolute() for source in inputs], work)
            workers = JobCluster(cluster, paths, session.memory, stack.enter_context(ExitStack()))
            stack.enter_context(using(cluster=workers))
        if isinstance(cluster, Running):  # its size is known only once connected
            assumed = Resources(session.memory, session.reserved, capacity())
            stack.enter_context(using(**vars(cluster_resources(current_client(), assumed, memory))))
        yield draft


@contextmanager
def scratch_in(folder: AnyPath, cluster: ClusterSection | None) -> Iterator[None]:
    if not is_remote(folder):
        with using(scratch=folder.absolute()):
            yield
        return
    # TLS keys and parsed text need a local disk. Queued workers can see the working directory.
    parent = Path.cwd() if isinstance(cluster, Queue) else None
    with (
        tempfile.TemporaryDirectory(prefix=".dimpipe-", dir=parent) as local,
        using(scratch=Path(local), remote_scratch=folder),
    ):
        yield
