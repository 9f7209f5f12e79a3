"""Against a real one-node Slurm, in network and host-name namespaces of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.processes import Background, require

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost CPUs=4 RealMemory=8000
PartitionName=batch Nodes=localhost Default=YES State=UP
"""
SITE = {"queue": "batch", "workers": 2, "walltime": "00:10:00", "host": "127.0.0.1", "wait": 120}


class Site:
    def __init__(self, holder, folder):
        self.prefix = ["nsenter", "--target", str(holder.pid), "--net", "--uts"]
        self.env = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}

    def start(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([*self.prefix, *command], env=self.env, **quiet)

    def ask(self, *command):
        done = subprocess.run(
            [*self.prefix, *command], env=self.env, capture_output=True, text=True
        )
        return done.stdout.split()

    def run(self, folder, job, **site):
        job = job | {"output": "my results", "cluster": {"slurm": SITE | site}}
        return Background(folder, job, prefix=self.prefix, env=self.env)

    def jobs(self, *options):
        return self.ask("squeue", "--noheader", "--format=%i", *options)

    def eventually(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)


@pytest.fixture(scope="module")
def slurm():
    require("slurmctld", "slurmd", "sbatch", "scancel", "sinfo", "squeue", "munged", root=True)
    require("unshare", "nsenter", "hostname", "ip")
    # The C library resolves no names for Slurm on a host whose only address is 127.0.0.1.
    network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
    setup = f"hostname localhost && {network} && echo ready && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", setup], **pipes) as holder,
    ):
        if not holder.stdout.readline():
            pytest.skip("namespaces cannot be made here")
        site = Site(holder, folder)
        if site.start("true").wait():
            pytest.skip("namespaces cannot be entered here")
        Path(folder, "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        Path(folder, "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons = [site.start("munged", "-Ff", f"--socket={folder}/munge.socket", *files)]
        try:
            site.eventually(Path(folder, "munge.socket").exists)
            daemons += [site.start("slurmctld", "-D"), site.start("slurmd", "-D")]
            site.eventually(lambda: site.ask("sinfo", "--noheader", "--format=%t") == ["idle"])
            yield site
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_a_job_survives_scancel_and_leaves_the_queue_empty(slurm, long_job, assert_right, tmp_path):
    with slurm.run(tmp_path, long_job) as run:
        run.wait_for_progress()
        slurm.ask("scancel", slurm.jobs("--states=RUNNING")[0])
        assert "was lost; replacing it" in run.finish()
    assert_right(tmp_path / "my results")
    slurm.eventually(lambda: not slurm.jobs())
    assert not list(tmp_path.rglob("*.pem"))


def test_the_wall_time_signal_cancels_even_waiting_jobs(slurm, long_job, tmp_path):
    with slurm.run(tmp_path, long_job, workers=3, cores=4) as run:
        run.wait_for_progress()
        assert slurm.jobs("--states=PENDING")
        run.process.terminate()
        run.finish(status=1)
    slurm.eventually(lambda: not slurm.jobs())


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ({"queue": "nonesuch"}, "invalid partition specified: nonesuch"),
        ({"prologue": ["echo no such module; exit 1"]}, "no such module"),
    ],
)
def test_a_job_that_cannot_start_gives_the_queues_own_words(slurm, long_job, tmp_path, site, words):
    with slurm.run(tmp_path, long_job, **site) as run:
        assert words in run.finish(status=2)
    slurm.eventually(lambda: not slurm.jobs())


def test_the_slurm_study_runs(slurm, tmp_path):
    study = shutil.copytree(Path(__file__).parents[3] / "workflows/slurm", tmp_path / "study")
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    small = ["--set", "input=example:digits", "--set", "memory=1GB"]
    small += ["--set", "cluster.slurm.workers=1", "--set", "cluster.slurm.cores=1"]
    slurm.ask(
        "env", path, "sbatch", "--wait", f"--chdir={study}", "--mem=1G", study / "run.sh", *small
    )
    assert (study / "results/run.json").exists(), next(study.glob("*.log")).read_text()
