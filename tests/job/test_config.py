import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from dimpipe import DimpipeError
from dimpipe.job.config.job import load_job
from dimpipe.job.config.overrides import parse_override
from dimpipe.job.config.reference import job_schema

HEAD = "input: x.zarr\noutput: out\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides, name="job.yaml", encoding="utf-8"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode(encoding))
        return load_job(name, dict(map(parse_override, overrides)))

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "steps:\n  - pca:\n      n_component: 2",
            'line 5: pca has no parameter "n_component". Did you mean "n_components"?',
        ),
        ("steps:\n  - pca\n  - standardise", 'line 5: there is no step "standardise". Did you'),
        ("steps: [PCA]", 'Did you mean "pca"?'),
        ("steps: [pca]\nmemroy: 1GB", 'line 4: a job has no parameter "memroy". Did you mean'),
        ("steps: [pca]\noutput: other", 'line 4: "output" is already on line 2'),
        ("steps:\n- pca: {whiten: 1, whiten: 0}", 'line 4: "whiten" is already on line 4'),
        ("steps:\n- pca: {solver: tsqrr}", 'line 4: pca.solver cannot be "tsqrr". Did you mean'),
        ("steps:\n- pca: {whiten: maybe}", 'pca.whiten should be true or false, not "maybe"'),
        ("steps:\n- pca: {n_components: 1.0}", "line 4: pca.n_components should be a whole"),
        ("steps:\n- pca:\n  n_components: 2", "line 4: write each step as"),
        ("steps:\n- pca: 3", "line 4: pca takes its parameters by name, as in"),
        ("steps:\n- select_filter: 3", '"select_filter: {n_features: 3}"'),
        ("steps:\n- standardize: 3", "line 4: standardize should be a mapping"),
        ("steps: [pca]\ntarget: y", 'line 4: "target" belongs under input. Write "input: {path'),
        ("steps: [pca]\nwhiten: true", 'line 4: "whiten" belongs under pca'),
        ("steps: [pca]\ncluster: {local: {dashboard: here}}", "should be a port, or host:port"),
        ("steps: pca", "line 3: steps should be a list"),
        ("steps: []", "line 3: steps should be a list"),
        ("", '"steps" is missing'),
        ("steps: [pca]\nmemory: 4", "line 4: memory should be a size of at least 1MB"),
        ("steps: [pca]\nmemory: lots", "line 4: memory should be a size such as"),
        ("steps: [pca]\nseed: -1", "line 4: seed should be greater than or equal to 0"),
        ("steps:\n\t- pca", "line 4: this is not valid YAML"),
        ("steps: !!python/object/apply:print [x]", "line 3: a job has no use for the tag"),
        ("steps: [pca]\n---\nseed: 1", "a file holds one job"),
        ("steps: &loop [*loop]", "line 3: no finished value"),
        ("steps: " + "[" * 50_000, "over 32 levels deep"),
        ("steps: [pca]\n" + "#" * 10**6, "over 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(DimpipeError, match=r"^job\.yaml") as raised:
        load(HEAD + text)
    assert message in str(raised.value)


@pytest.mark.parametrize(("copies", "message"), [(9, "over 1 MB"), (1, "over 32 levels")])
def test_aliases_count_as_expanded(load, copies, message):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * copies)}]" for n in range(1, 40)]
    with pytest.raises(DimpipeError, match=message):
        load("\n".join(["a0: &a0 x", *lines]))


@pytest.mark.parametrize(
    ("written", "size"),
    [("4GB", 4e9), ("4 GiB", 2**32), ("1.5g", 1.5e9), ("500 MB", 5e8), ("2e9", 2e9)],
)
def test_sizes_mean_what_the_writer_meant(load, written, size):
    assert load(f"{HEAD}steps: [pca]\nmemory: {written}").memory == size


@pytest.mark.parametrize("text", ["no", "010", "12:00:00", "1e-4", "2024-01-01"])
def test_text_stays_text(load, text):
    job = load(f"input: {{path: x.zarr, array: {text}}}\noutput: {text}\nsteps: [pca]")
    assert job.input.array == job.output.path == text


def test_numbers_and_flags_are_read_by_the_schema(load):
    job = load(HEAD + "seed: 010\nsteps:\n- pca: {n_components: 1e-4, whiten: no}\n- svd:")
    assert (job.seed, job.steps[0].n_components, job.steps[0].whiten) == (10, 1e-4, False)
    assert job.steps[1].random_state == 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_saved_on_windows_reads_the_same(load, encoding):
    text = "input: données.zarr\r\noutput: out\r\nsteps: [pca]\r\n"
    assert load(text, encoding=encoding).input.path == "données.zarr"


def test_anchors_and_merges_work(load):
    job = load(HEAD + "steps:\n- pca: &p {n_components: 3}\n- pca: {<<: *p, whiten: true}")
    assert (job.steps[1].n_components, job.steps[1].whiten) == (3, True)


def test_paths_are_relative_to_where_they_were_written(load):
    job = load(HEAD + "steps: [pca]", "input.path=new.zarr", name="study/job.yaml")
    assert (job.input.path, job.output.path) == ("new.zarr", "study/out")


def test_overrides_reach_steps_and_shorthands(load):
    job = load(HEAD + "steps: [pca, pca]", "pca_2.n_components=5", "output.rows=false", "seed=3")
    assert [step.n_components for step in job.steps] == [None, 5]
    assert (job.output.path, job.output.rows, job.seed) == ("out", False, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pca.n_component=2", 'Did you mean "n_components"'),
        ("pcaa.whiten=true", 'Did you mean "pca"'),
        ("pca.whiten", "write it as key.path=value"),
        ("seed=x", "should be a whole number"),
    ],
)
def test_a_mistake_in_an_override_names_it(load, override, message):
    with pytest.raises(DimpipeError, match=f"^--set .*{message}"):
        load(HEAD + "steps: [pca]", override)


def test_the_schema_accepts_our_jobs_and_refuses_a_mistake():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(job_schema())))
    validator.check_schema(validator.schema)
    for path in (Path(__file__).parents[2] / "configs").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    job = {"input": "x.zarr", "output": "out"}
    for step in ({"pca": {"n_component": 2}}, {"pca": {"n_components": -2}}, "pcaa"):
        assert not validator.is_valid({**job, "steps": [step]})
