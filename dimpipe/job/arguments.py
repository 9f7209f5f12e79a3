"""The arguments of `apply`, `update`, `convert` and `export`, which are checked as a job is."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from dimpipe.io.files import input_paths
from dimpipe.io.options import Input
from dimpipe.job.cluster.config import Cluster
from dimpipe.job.config.document import Document
from dimpipe.job.config.job import ClusterFile, use_cluster_file
from dimpipe.job.config.overrides import overridden
from dimpipe.job.resources import job_session, on_cluster, scratch_in
from dimpipe.params import ABSOLUTE_PATHS, Location, Section, Size
from dimpipe.result.atomic import atomic_path, work_folder
from dimpipe.result.manifest import MANIFEST
from dimpipe.result.model import MODEL
from dimpipe.storage.paths import AnyPath, as_path, is_remote


class Arguments(Section):
    memory: Size | None = None
    cluster: Cluster = None

    @classmethod
    def of(
        cls, given: dict[str, Any], overrides: Mapping[str, Any] | None, cluster: ClusterFile
    ) -> Self:
        """`overrides` set `memory`, `cluster.*` and `input.*`. Messages name the class's title."""
        document = Document(str(cls.model_config["title"]), given)
        use_cluster_file(document, cluster)
        return overridden(document, overrides, ["input", "memory", "cluster"]).validated(cls)

    @contextmanager
    def writing(
        self, path: AnyPath, inputs: list[AnyPath], *, shards: bool = False
    ) -> Iterator[AnyPath]:
        """Yields a draft of the output, as `atomic_path` does, under this budget and cluster."""
        with ExitStack() as stack:
            draft = stack.enter_context(atomic_path(path, shards=shards))
            stack.enter_context(job_session(self.memory, self.cluster))
            work = work_folder(path).absolute()
            scratch = work / "scratch" if is_remote(work) else draft.parent
            stack.enter_context(scratch_in(scratch, self.cluster))
            if self.cluster is not None:
                stack.enter_context(on_cluster(self.cluster, inputs, work, self.memory))
            yield draft


class ModelArguments(Arguments):
    """Those of a command that gives new rows to a fitted result."""

    model: Location
    input: Input
    output: Location

    @property
    def sources(self) -> list[AnyPath]:
        """The paths that are read. Users may keep other files in the model's folder."""
        folder = as_path(self.model)
        return [folder / MODEL, folder / MANIFEST, *input_paths(self.input)]

    @property
    def work(self) -> dict[str, Any]:
        """What decides the answer, spelled the same from any working directory."""
        left_out = {"memory", "cluster", "output"}
        return self.model_dump(mode="json", exclude=left_out, context=ABSOLUTE_PATHS)
