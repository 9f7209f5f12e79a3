"""What a cluster section opens, and what it leaves in a result."""

import re
import urllib.request

import pytest

from dimpipe.job.config.job import load_job
from tests.job.cluster.test_local import listeners
from tests.processes import Background

JOB = {"input": "example:wine", "steps": ["pca"], "output": "out"}


def test_a_dashboard_on_a_bare_port_is_served_on_loopback_alone(long_job, tmp_path):
    pytest.importorskip("bokeh")
    job = long_job | {"output": "out", "cluster": {"local": {"workers": 1, "dashboard": 0}}}
    # Checked before anything listens.
    assert load_job(job).cluster.dashboard == "127.0.0.1:0"
    with Background(tmp_path, job) as run:
        run.wait_for_progress()
        said = re.search(r"http://127.0.0.1:\d+/\w+", run.log.read_text())
        [worker] = run.process.children()
        worker.suspend()  # so that the run outlasts the checks
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(said[0], timeout=60) as page:
            assert b"Bokeh" in page.read()
        assert [address.ip for address in listeners([run.process])] == ["127.0.0.1"] * 2
        worker.resume()


@pytest.mark.parametrize("verb", ["plan", "run"])
def test_a_dashboard_without_bokeh_is_refused(command, monkeypatch, verb):
    monkeypatch.setattr("dimpipe.job.cluster.checks.find_spec", lambda name: None)
    command("init")
    printed = command(verb, "job.yaml", "--set", "cluster.local.dashboard=127.0.0.1:0")
    assert printed.status == 2 and '"dashboard" extra' in printed.err


def test_shell_lines_are_left_out_of_the_recorded_job():
    site = {"queue": "batch", "prologue": ["export KEY=secret"], "directives": ["--export=secret"]}
    recorded = load_job(JOB | {"cluster": {"slurm": site}}).model_dump_json()
    assert "batch" in recorded and "secret" not in recorded
