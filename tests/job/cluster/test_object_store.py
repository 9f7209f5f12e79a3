"""Against moto's S3 server, on loopback."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import s3fs
from deltalake import write_deltalake
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.changes import Snapshot
from dimpipe.result.folder import result_folder
from dimpipe.storage import paths
from tests.oracles import store, with_spectrum
from tests.processes import Background

KEY, SECRET = "AKIAONLYFORTHESETESTS", "a-secret-that-must-not-leak"
X = with_spectrum(400, 6)


@pytest.fixture(scope="module")
def bucket():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert server.poll() is None
                time.sleep(0.1)
            s3 = s3fs.S3FileSystem(use_listings_cache=False)
            s3.mkdir("lab")
            yield s3
        finally:
            server.terminate()


@pytest.fixture
def job(bucket, tmp_path, request):
    name = request.node.name[:40]
    store(tmp_path / "x.zarr", X, (100, 6), shards=(200, 6))
    bucket.put(str(tmp_path / "x.zarr"), f"lab/{name}/x.zarr", recursive=True)
    steps = [{"pca": {"n_components": 2}}]
    return {"input": f"s3://lab/{name}/x.zarr", "steps": steps, "output": f"s3://lab/{name}/out"}


def assert_rows(result, count=2):
    rows = dimpipe.read(f"{result}/data.zarr").to_numpy()
    assert_allclose(rows, dimpipe.PCA(count).fit_transform(X), atol=1e-10)
    assert_allclose(dimpipe.load(result).transform(X), rows, atol=1e-10)


def test_two_workers_read_and_write_and_no_secret_shows(bucket, job, tmp_path):
    with Background(tmp_path, job | {"cluster": {"local": {"workers": 2}}}) as run:
        log = run.finish()
    assert_rows(job["output"])
    written = bucket.cat(bucket.find(job["output"]))
    entries = {name.split("/")[3] for name in written}
    assert entries == {"data.zarr", "model.zarr", "report.html", "run.json"}
    for text in (log.encode(), *written.values()):
        assert KEY.encode() not in text and SECRET.encode() not in text
    assert dimpipe.run(job).reused


def test_a_result_is_replaced_only_on_request_and_changed_input_is_noticed(bucket, job):
    dimpipe.run(job)
    bucket.pipe(f"{job['input']}/zarr.json", bucket.cat(f"{job['input']}/zarr.json") + b" ")
    with pytest.raises(DimpipeError, match="Add --overwrite"):
        dimpipe.run(job)
    dimpipe.run(job, {"pca.n_components": 3}, overwrite=True)
    assert_rows(job["output"], 3)
    with pytest.raises(DimpipeError, match="overlaps"):
        dimpipe.run(job, {"output": f"{job['input']}/inside"})


def test_a_second_writer_is_refused(job):
    with (
        result_folder(paths.as_path(job["output"]), []).writing(),
        pytest.raises(DimpipeError, match="Another run is writing"),
    ):
        dimpipe.run(job)


def test_passing_faults_are_retried(job, monkeypatch):
    monkeypatch.setattr(paths, "_PAUSES", (0, 0))
    failed = set()

    def once_failing(request):
        async def flaky(self, key, *arguments, **options):
            if (request, self.path, key) not in failed:
                failed.add((request, self.path, key))
                raise ConnectionResetError
            return await request(self, key, *arguments, **options)

        return flaky

    for name in ("get", "set"):
        monkeypatch.setattr(paths.FsspecStore, name, once_failing(getattr(paths.FsspecStore, name)))
    assert_rows(dimpipe.run(job).path)
    assert len(failed) > 10


def test_a_killed_run_resumes_from_the_store(bucket, long_job, assert_right, tmp_path):
    job = long_job | {"output": "s3://lab/resumed"}
    with Background(tmp_path, job) as run:
        run.wait_until(lambda: bucket.glob("lab/resumed/.dimpipe-unfinished/*/journal/*"))
        assert run.kill()
    with Background(tmp_path, job) as run:
        assert "earlier run" in run.finish()
    assert_right(job["output"])


def test_other_formats_and_commands_take_urls(bucket, job, command):
    for number, part in enumerate(np.split(X, 2)):
        np.save("part.npy", part)
        bucket.put("part.npy", f"lab/parts/{number}.npy")
    Path("job.yaml").write_text(json.dumps(job | {"input": "s3://lab/parts/*.npy"}))
    assert command("run", "job.yaml").status == 0
    assert "2 components" in command("inspect", job["output"]).out
    assert command("apply", job["output"], job["input"], "applied").status == 0
    assert command("export", job["output"], "rows.npy").status == 0
    assert_allclose(np.load("rows.npy"), dimpipe.read("applied/data.zarr").to_numpy(), atol=1e-12)


def test_a_wrong_url_is_named(bucket, job):
    with pytest.raises(DimpipeError, match="Nothing is at s3://lab/absent"):
        dimpipe.run(job, {"input": "s3://lab/absent.zarr"})


@pytest.mark.parametrize("url", [f"s3://{KEY}:{SECRET}@lab/x", f"s3://lab/x?token={SECRET}"])
def test_a_secret_in_a_url_is_refused_without_being_repeated(url):
    with pytest.raises(DimpipeError, match="may not hold a password") as raised:
        dimpipe.run({"input": url, "steps": ["pca"], "output": "out"})
    assert SECRET not in str(raised.value)


def test_a_pattern_in_a_delta_table_is_read_by_its_log_and_keeps_its_keys(bucket, tmp_path):
    for shift in (1, 0):
        table = pa.table({"a": X[:, 0] + shift, "year": [9] * 200 + [10] * 200})
        write_deltalake(tmp_path / "t", table, partition_by=["year"], mode="overwrite")
    bucket.put(str(tmp_path / "t"), "lab/delta/t", recursive=True)
    for url in ("s3://lab/delta", "s3://lab/delta/t/*/*.parquet"):
        assert_allclose(dimpipe.read(url).to_numpy(), table.to_pandas())


def test_a_reader_with_no_right_to_list_reads_one_file(bucket, job, command, monkeypatch):
    np.save("x.npy", X)
    bucket.put("x.npy", "lab/unlisted/x.npy")
    call = s3fs.S3FileSystem._call_s3

    async def without_listing(self, method, *arguments, **options):
        """S3 then also answers 403 for a key that it does not have."""
        try:
            if not method.startswith("list"):
                return await call(self, method, *arguments, **options)
        except FileNotFoundError:
            pass
        raise PermissionError("Forbidden")

    async def no_pages(*_, **__):
        yield await without_listing(None, "list")

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", without_listing)
    monkeypatch.setattr(s3fs.S3FileSystem, "_iterdir", no_pages)
    one_file = job | {"input": "s3://lab/unlisted/x.npy", "output": "out"}
    assert_rows(dimpipe.run(one_file).path)
    assert dimpipe.run(one_file).reused
    for url in (job["input"], "s3://lab/unlisted/*.npy"):
        with pytest.raises(DimpipeError, match=r"s3://lab/.*refused.*s3:ListBucket"):
            dimpipe.run(one_file | {"input": url})


def test_an_object_that_changes_during_a_run_is_refused(bucket, job, monkeypatch):
    def replace_a_shard(*_):
        bucket.copy(f"{job['input']}/c/0/0", f"{job['input']}/c/1/0")

    monkeypatch.setattr("dimpipe.job.run.save_model", replace_a_shard)
    with pytest.raises(DimpipeError, match=r"x\.zarr changed while it was being read"):
        dimpipe.run(job)


def test_the_tables_beside_remote_genotypes_are_part_of_the_input(bucket):
    bucket.pipe({f"lab/plink/x.{end}": b"old" for end in ("bed", "bim", "fam")})
    snapshot = Snapshot([paths.as_path("s3://lab/plink/x.bed")])
    bucket.pipe("lab/plink/x.fam", b"new")
    with pytest.raises(DimpipeError, match=r"x\.fam changed"):
        snapshot.check()
