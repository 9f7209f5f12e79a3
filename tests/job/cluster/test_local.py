import json
import shutil
import socket
import ssl
from pathlib import Path

import psutil
import pytest
from distributed import Client, LocalCluster, Security

import dimpipe
from dimpipe import DimpipeError
from dimpipe.job.cluster import checks
from tests.processes import Background, stored_arrays

LOCAL = {"output": "out", "cluster": {"local": {"workers": 2}}}


def listeners(processes):
    sockets = (one for process in processes for one in process.net_connections())
    return [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]


def test_a_killed_worker_is_replaced_and_changes_nothing(long_job, assert_right, tmp_path):
    with Background(tmp_path, long_job | LOCAL | {"output": "whole"}) as run:
        run.finish()
    assert_right(tmp_path / "whole")
    assert json.loads((tmp_path / "whole/run.json").read_text())["peak_memory"] <= 600e6

    with Background(tmp_path, long_job | LOCAL) as run:
        run.wait_for_progress()
        first = run.process.children()
        for worker in first:
            worker.kill()
        later = run.wait_until(lambda: set(run.process.children()) - set(first))
        assert "was lost; replacing it" in run.finish()
    assert stored_arrays(tmp_path / "out") == stored_arrays(tmp_path / "whole")
    assert not any(worker.is_running() for worker in later)


def test_only_holders_of_the_keys_can_connect_and_only_on_loopback(long_job, tmp_path):
    with Background(tmp_path, long_job | LOCAL) as run:
        run.wait_for_progress()
        workers = run.process.children()
        for worker in workers:  # so that the run outlasts the checks
            worker.suspend()
        [scheduler] = listeners([run.process])
        assert [address.ip for address in listeners([run.process, *workers])] == ["127.0.0.1"] * 3
        [keys] = tmp_path.glob("out/**/key.pem")
        assert not (keys.stat().st_mode | keys.parent.stat().st_mode) & 0o077

        address = f"127.0.0.1:{scheduler.port}"
        with pytest.raises(OSError):
            Client(f"tcp://{address}", timeout=1)
        with pytest.raises(OSError):
            Client(f"tls://{address}", security=Security.temporary(), timeout=1)
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        with (
            pytest.raises(OSError),
            trusting.wrap_socket(socket.create_connection(scheduler)) as line,
        ):
            if not line.recv(1):
                raise ConnectionResetError
        for worker in workers:
            worker.resume()
        run.process.kill()
    assert psutil.wait_procs(workers, timeout=30)[1] == [] or all(map(_ended, workers))


def _ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Someone else's cluster, with TLS files and a scheduler file."""
    folder, keys = tmp_path_factory.mktemp("site"), Security.temporary()
    (folder / "cert.pem").write_text(keys.tls_client_cert)
    (folder / "key.pem").write_text(keys.tls_client_key)
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=1, host="127.0.0.1", security=keys, protocol="tls://", **loopback
    ) as site:
        (folder / "scheduler.json").write_text(json.dumps({"address": site.scheduler_address}))
        section = (
            "{file: scheduler.json, tls_ca_file: cert.pem, tls_cert: cert.pem, tls_key: key.pem}"
        )
        (folder / "site.yaml").write_text(f"cluster:\n  scheduler: {section}\n")
        yield folder / "site.yaml"


DIGITS = {"input": "example:digits", "steps": ["pca"], "output": "out"}


def test_a_running_cluster_is_used_from_a_sites_file(running, long_job, assert_right, command):
    Path("job.yaml").write_text(json.dumps(long_job | LOCAL))
    assert command("run", "job.yaml", "--cluster", running).status == 0
    assert_right("out")
    assert "scheduler" in json.loads(Path("out/run.json").read_text())["job"]["cluster"]
    assert command("apply", "out", long_job["input"], "again", "--cluster", running).status == 0
    assert stored_arrays("again").items() <= stored_arrays("out").items()


def test_workers_with_another_dimpipe_are_refused(running, command, monkeypatch):
    monkeypatch.setattr(checks, "source_digest", lambda: "another")
    with pytest.raises(DimpipeError, match="does not have the same dimpipe"):
        dimpipe.run(DIGITS, cluster=running)
    assert not Path("out").exists()


def test_a_worker_that_cannot_see_or_write_is_named(cluster, tmp_path):
    workers = list(cluster.nthreads())
    with pytest.raises(DimpipeError, match=r"cannot see the input .*elsewhere"):
        checks.check_workers(
            cluster, workers, checks.SharedPaths([tmp_path / "elsewhere"], tmp_path)
        )
    with pytest.raises(DimpipeError, match="cannot write to the output"):
        checks.check_workers(cluster, workers, checks.SharedPaths([], tmp_path / "unmounted/work"))


def test_an_input_that_a_worker_loses_is_not_read_as_zeros(long_job, tmp_path):
    data = dimpipe.read(shutil.copytree(long_job["input"], tmp_path / "x.zarr"))
    shutil.rmtree(tmp_path / "x.zarr/c/3")
    with pytest.raises(DimpipeError, match="chunk c/3/0 is missing"):
        dimpipe.PCA(2).fit(data)


def test_waiting_is_visible_and_ends(running, command):
    Path("job.yaml").write_text(json.dumps(DIGITS))
    more = ["--set", "cluster.scheduler.workers=3", "--set", "cluster.scheduler.wait=1s"]
    printed = command("run", "job.yaml", "--cluster", running, *more)
    assert printed.status == 2 and "waiting for workers: 1 of 3" in printed.err
    assert "Only 1 of 3 workers had joined after 1 s" in printed.err
