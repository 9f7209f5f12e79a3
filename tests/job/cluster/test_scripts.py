"""Queues other than Slurm are checked only by the scripts that they would be given."""

import shlex
import subprocess
from pathlib import Path

import pytest

import dimpipe
from dimpipe import DimpipeError
from dimpipe.job.cluster.config import Slurm
from dimpipe.job.cluster.launch import WorkerSpec, queue_job
from tests.processes import require

JOB = {"input": "example:digits", "steps": ["pca"], "output": "out", "memory": "8GiB"}
SITE = "{queue: batch, account: lab, workers: 8, cores: 16, walltime: 12:00:00}"


@pytest.mark.parametrize(
    ("section", "lines"),
    [
        (
            f"slurm: {SITE}",
            ["-p batch", "-A lab", "--cpus-per-task=16", "--mem=8192M", "-t 12:00:00"],
        ),
        (f"pbs: {SITE}", ["-q batch", "-A lab", "ncpus=16:mem=8192MB", "walltime=12:00:00"]),
        (f"lsf: {SITE}", ["-q batch", '-P "lab"', "-n 16", "-W 12:00\n"]),
        (f"sge: {SITE}", ["-q batch", "-P lab", "-pe smp 16", "mem_free=8192M", "h_rt=12:00:00"]),
        ("htcondor: {cores: 16}", ["DaskWorkerCores = 16", "DaskWorkerMemory = 8589934592"]),
    ],
    ids=lambda value: value[:3] if isinstance(value, str) else "",
)
def test_plan_prints_the_batch_script(section, lines, command):
    Path("site.yaml").write_text(section)
    plan = str(dimpipe.plan(JOB, cluster="site.yaml"))
    assert [line for line in [*lines, "--nthreads 16"] if line not in plan] == []
    assert list(Path().iterdir()) == [Path("site.yaml")]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("slurm:\n  queu: batch", r'site\.yaml, line 2: slurm has no parameter "queu"\. Did you'),
        ("slrum: {}", 'Did you mean "slurm"'),
        ("slurm: {queue: a; touch b}", "slurm.queue should be one word"),
        ("slurm: {walltime: soon}", "such as 12:00:00"),
        ("scheduler: {}", 'either "address" or "file"'),
    ],
)
def test_a_mistake_in_a_sites_file_is_placed_there(section, message, command):
    Path("site.yaml").write_text(section)
    with pytest.raises(DimpipeError, match=message):
        dimpipe.plan(JOB, cluster="site.yaml")


def test_an_awkward_folder_name_stays_text_in_the_script(tmp_path):
    require("bash")
    folder = tmp_path / "it's $(touch made) here"
    folder.mkdir()
    script = queue_job(Slurm(), WorkerSpec("tls://127.0.0.1:1", "w", folder, 10**9)).job_script()
    *setting_up, worker = script.strip().splitlines()
    subprocess.run(["bash", "-c", "\n".join(setting_up)], cwd=tmp_path, check=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [folder.name, "w.ended", "w.log"]
    assert shlex.split(worker)[-1] == str(folder)


def test_a_missing_submit_command_is_named(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DimpipeError, match='there is no command "qsub" here'):
        dimpipe.run(JOB | {"cluster": {"pbs": {"host": "127.0.0.1"}}})
