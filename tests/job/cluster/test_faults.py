"""Faults of a site, with stand-ins for its commands. Everything listens on loopback."""

import json
import os
import shlex
from importlib import import_module
from pathlib import Path

import dask
import pytest
from distributed import LocalCluster, Security

import dimpipe
from dimpipe import DimpipeError
from dimpipe.engine import executor
from dimpipe.job.cluster import worker
from dimpipe.job.cluster.config import PBS, SGE
from dimpipe.job.cluster.launch import WorkerSpec, queue_job
from tests.processes import require

import_module("dask_jobqueue")  # it sets its defaults, which no test may undo

JOB = {"input": "example:digits", "steps": ["pca"], "output": "out", "memory": "1GB"}
SPEC = WorkerSpec("tls://127.0.0.1:1", "w", Path("keys"), 10**9)


@pytest.fixture
def install(command, tmp_path, monkeypatch):
    """Puts a shell script on the path."""
    require("bash")
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


def test_a_worker_runs_under_a_sites_settings(install, tmp_path):
    install("qsub", 'cp "$1" job.sh; bash job.sh </dev/null >/dev/null 2>&1 & echo 1')
    install("qdel", "exit 0")
    site = {"local-directory": str(tmp_path / "node"), "death-timeout": "30s"}
    with dask.config.set({f"jobqueue.pbs.{key}": value for key, value in site.items()}):
        result = dimpipe.run(JOB | {"cluster": {"pbs": {"host": "127.0.0.1", "wait": 60}}})
    assert result.manifest["output_shape"][0] == 1797
    assert (tmp_path / "node/dask-scratch-space").is_dir()


@pytest.mark.parametrize("folder", ["/node", ""])  # as $TMPDIR may expand
def test_a_worker_takes_every_flag_of_dask_jobqueue(folder):
    keys = Security(tls_ca_file="ca", tls_worker_cert="cert", tls_worker_key="key")
    job = type(queue_job(PBS(), SPEC))(
        SPEC.scheduler,
        name="w",
        cores=4,
        processes=2,
        memory="1GB",
        protocol="tls://",
        security=keys,
        interface="ib0",
        local_directory=folder,
        worker_extra_args=["--keys", "keys", "--lifetime", "1h"],
    )
    words = shlex.split(job.job_script().strip().splitlines()[-1])
    assert {"--nworkers", "--nanny", "--protocol", "--tls-key"} <= set(words)
    options = worker.parse(words[words.index(SPEC.scheduler) :])
    assert (options.scheduler, options.keys, options.interface) == (SPEC.scheduler, "keys", "ib0")
    assert options.local_directory == (folder or None)


def test_grid_engine_is_told_which_shell_to_use():
    assert "\n#$ -S /bin/bash\n" in queue_job(SGE(), SPEC).job_script()


@pytest.mark.parametrize("stdin", [True, False])
def test_lsf_refuses_in_its_own_words(install, stdin):
    install("bsub", 'grep -e "-q nosuch" $1 && echo "nosuch: No such queue." >&2; exit 255')
    with (
        dask.config.set({"jobqueue.lsf.use-stdin": stdin}),
        pytest.raises(DimpipeError, match=r"did not accept.*nosuch: No such queue"),
    ):
        dimpipe.run(JOB | {"cluster": {"lsf": {"host": "127.0.0.1", "queue": "nosuch"}}})


def test_lsf_without_its_command_says_so(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DimpipeError, match='there is no command "bsub" here'):
        dimpipe.run(JOB | {"cluster": {"lsf": {"host": "127.0.0.1"}}})


def test_a_lost_scheduler_is_named_and_the_job_can_be_run_again(command, monkeypatch):
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    submit = executor.submit
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        LocalCluster(
            n_workers=1, processes=False, host="127.0.0.1", protocol="tcp://", **loopback
        ) as site,
    ):

        def submit_and_lose(*arguments):
            futures = submit(*arguments)
            site.sync(site.scheduler.close)
            return futures

        monkeypatch.setattr(executor, "submit", submit_and_lose)
        address = site.scheduler_address
        Path("job.yaml").write_text(json.dumps(JOB | {"cluster": {"scheduler": address}}))
        printed = command("run", "job.yaml")
    assert printed.status == 2 and f"The scheduler at {address} was lost. Start" in printed.err
    assert "Traceback" not in printed.err
    assert not dimpipe.run(JOB).reused
