import base64
import io
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.data.grid import Grid
from dimpipe.engine import rows as writing
from dimpipe.report import embedding
from dimpipe.report.figures import PlotAxis
from dimpipe.report.learned import step_figures
from dimpipe.report.pictures import gallery
from dimpipe.result.rows import save_rows
from dimpipe.storage.paths import as_path
from tests.processes import require

MARKUP = '"><img src=x onerror=alert(1)></svg><script>alert(2)</script>'
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
ROWS, VARIANCE = "The reduced rows", ["Variance of each component", "Cumulative variance"]
CLASSES, KEPT = "Class balance", ["Kept columns", "The best that were not kept"]
JOBS = {
    "images": ({"input": "example:digits", "steps": ["pca"]}, [*VARIANCE, "Components", ROWS]),
    "factors": (
        {"steps": [{"factor_analysis": {"n_components": 3}}]},
        [*VARIANCE, "Loadings", ROWS],
    ),
    "nmf": ({"steps": [{"nmf": {"n_components": 1}}]}, ["Convergence", "Loadings", ROWS]),
    "kernel": ({"steps": [{"kernel_pca": {"n_components": 3}}]}, [VARIANCE[0], ROWS]),
    "covariance": ({"steps": ["covariance"]}, ["Strong correlations"]),
    "filter": ({"steps": ["select_filter"]}, [CLASSES, "Kept columns", ROWS]),
    "embedded": (
        {"steps": ["select_embedded"]},
        [CLASSES, "Along the penalty's path", *KEPT, ROWS],
    ),
    "wrapper": (
        {"steps": [{"select_wrapper": {"n_features": 4}}]},
        [
            *(CLASSES, "Scores on held-out rows", "How often each column was kept"),
            *("Best subset of each size", "The search", *KEPT, ROWS),
        ],
    ),
    "sweep": (
        {"steps": ["log1p", "pca"], "sweep": {"pca.n_components": [2, 4, 6]}},
        [CLASSES, "Score against pca.n_components", *VARIANCE, "Loadings", ROWS],
    ),
    "compare": (
        {"compare": {"a": ["standardize"], "b": ["normalize"]}},
        [CLASSES, "Scores on held-out rows"],
    ),
}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        try:
            started = driver.chromium.launch(executable_path=program, args=OFFLINE)
        except playwright.Error as error:  # Ubuntu's is a stub until its snap is installed
            pytest.skip(f"{program} does not start here: {error.message.splitlines()[0]}")
        yield started


@pytest.fixture
def opened(browser, tmp_path):
    """Runs a job and opens its report, which must neither complain nor ask for anything."""
    page, events = browser.new_page(offline=True), []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: events.append(request.url))

    def run(job):
        result = dimpipe.run({"input": "example:wine", "output": str(tmp_path / "out"), **job})
        report = result.path / "report.html"
        page.goto(report.as_uri())
        assert events == [report.as_uri()] and report.stat().st_size < 200_000
        return page

    yield run
    page.close()


@pytest.mark.parametrize("kind", JOBS)
def test_a_report_draws_the_figures_that_fit_its_job(opened, kind):
    job, titles = JOBS[kind]
    page = opened(job)
    assert page.locator("figure h3").all_inner_texts() == titles
    for chart in page.locator("svg").all():
        frame = chart.bounding_box()
        marks = [mark.bounding_box() for mark in chart.locator(".line, .dots").all()]
        assert max(mark["width"] for mark in marks) > frame["width"] / 10
        assert all(mark["height"] < frame["height"] for mark in marks)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 8)")
    assert page.locator("img").count() == 16 * (kind == "images")


def test_names_and_labels_stay_text(opened, tmp_path):
    table = pd.DataFrame(
        np.random.default_rng(0).random((30, 3)), columns=["身高", MARKUP, "{{ 1 }}"]
    )
    table.assign(kind=["甲类", MARKUP] * 15).to_csv(tmp_path / "名单.csv", index=False)
    source = {"path": str(tmp_path / "名单.csv"), "target": "kind"}
    page = opened({"input": source, "compare": {MARKUP: ["pca"]}})
    assert page.locator("script, img").count() == 0
    names = page.locator("td:first-child, .legend span").all_inner_texts()
    assert {"身高", "甲类", "{{ 1 }}"} <= set(names)
    assert sum(name.startswith(MARKUP[:40]) for name in names) == 4


def test_a_report_says_what_was_read_and_what_nearly_was_kept(opened, tmp_path):
    y = np.arange(100) < 20
    table = pd.DataFrame(np.random.default_rng(0).random((100, 3)) + y[:, None] * [0, 2, 1])
    notes = {f"note {at}": "text" for at in range(9)}
    table.add_prefix("c").assign(y=y, empty=np.nan, **notes).to_csv(
        tmp_path / "in.csv", index=False
    )
    source = {"path": str(tmp_path / "in.csv"), "target": "y"}
    page = opened({"input": source, "steps": [{"select_filter": {"n_features": 1}}]})

    def cells(title, selector="td:first-child"):
        return page.locator("figure", has_text=title).locator(selector).all_inner_texts()

    assert cells("Class balance", "td:not(:first-child)") == ["80", "80%", "20", "20%"]
    assert cells("Left out on reading") == [*notes, "empty"]
    assert cells("were not kept") == ["c2", "c0"]


def test_chinese_names_have_glyphs(opened):
    require("fc-list")
    if not subprocess.check_output(["fc-list", f":charset={ord('身'):x} {ord('高'):x}"]):
        pytest.skip("no Chinese font is installed, such as Debian's fonts-noto-cjk")
    page = opened({"steps": ["pca"]})
    # Without a font that has them, every character is the same empty box.
    same = """() => {
        const [first, second] = ["身", "高"].map(letter => {
            const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
            pen.font = getComputedStyle(document.body).font;
            pen.fillText(letter, 5, 30);
            return canvas.toDataURL();
        });
        return first == second;
    }"""
    assert not page.evaluate(same)


def test_the_report_leads_with_the_answer_and_costs_no_pass(tmp_path):
    job = {"input": "example:digits", "steps": [{"pca": {"n_components": 10}}]}
    result = dimpipe.run(job | {"output": str(tmp_path / "out")})
    [answer] = re.findall("<h1>(.*)</h1>", (result.path / "report.html").read_text())
    assert answer == "pca turned 64 columns into 10 components, with 73.8% of the variance."
    assert result.manifest["passes"] == 2


def test_components_that_are_selected_are_not_called_columns(tmp_path):
    steps = ["pca", {"select_filter": {"n_features": 3}}]
    result = dimpipe.run({"input": "example:wine", "steps": steps, "output": str(tmp_path / "out")})
    assert "turned 13 columns into 3 components." in (result.path / "report.html").read_text()


@pytest.mark.parametrize("search", ["forward", "backward"])
@pytest.mark.parametrize(("criterion", "sign"), [("mahalanobis", 1), ("conditional_entropy", -1)])
def test_the_best_score_so_far_only_improves(search, criterion, sign):
    selector = dimpipe.FilterSelector(criterion, search, n_features=3)
    figures = list(step_figures(selector.fit(dimpipe.read("example:wine"))))
    [plot] = [figure for figure in figures if figure.title == "The search"]
    [line] = [mark.path for mark in plot.marks if mark.kind == "line"]
    last = float(line.split()[-1])
    assert last == plot.y_pixels(sign * np.max(sign * selector.tried_scores_))


@pytest.mark.parametrize("values", [np.zeros((4, 2)), np.eye(3) * 1e-130, np.eye(2) * 1e140])
@pytest.mark.parametrize("step", ["pca", "covariance"])
def test_degenerate_rows_leave_no_nan_in_a_report(tmp_path, values, step):
    np.save(tmp_path / "x.npy", values)
    job = {"input": str(tmp_path / "x.npy"), "steps": [step], "output": str(tmp_path / "out")}
    assert not re.search(r"\b(nan|inf)\b", (dimpipe.run(job).path / "report.html").read_text())


@pytest.mark.parametrize("remote", [False, True])
def test_points_are_written_rows_from_end_to_end_with_rare_classes(tmp_path, monkeypatch, remote):
    monkeypatch.setattr(writing, "CHUNK_BYTES", 24_000)
    store = as_path(f"memory://{tmp_path.name}/data.zarr") if remote else tmp_path / "data.zarr"
    rows = np.arange(150_000.0).reshape(-1, 3)
    labels = np.repeat(["rare", "first", "last"], [3, 24_997, 25_000])
    save_rows(as_dataset(rows), store)
    drawn = embedding.sample_written(store / "X", np.array([2, 0]), labels, 0)
    assert_array_equal(drawn.points, rows[drawn.positions][:, [2, 0]])
    assert_array_equal(drawn.labels, labels[drawn.positions])
    assert np.sum(drawn.labels == "rare") == 3
    assert np.mean(drawn.labels == "last") == pytest.approx(0.5, abs=0.04)


def test_each_shade_of_a_numeric_target_is_in_the_legend():
    rows = np.arange(70)
    drawn = embedding.RowSample(np.ones((70, 2)), rows, 2020 + rows / 100, "")
    plot = embedding.scatter_plot(drawn, ["a", "b"])
    assert set(plot.legend.values()) == {mark.color for mark in plot.marks}


def picture(grid, row):
    [url] = gallery("", grid, {"": np.array(row, float)}).pictures.values()
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).convert("RGBA"))


def test_a_map_has_north_up_and_no_colour_where_there_is_no_value():
    grid = Grid(("lon", "lat"), (3, 2), {"lat": np.array([-10, 10])}, np.array([0, 1, 2, 3, 4]))
    pixels = picture(grid, [-1, 1, 0, 0, 0])
    assert pixels.shape == (2, 3, 4) and pixels[0, 2, 3] == 0
    (north_red, _, north_blue, _), (south_red, _, south_blue, _) = pixels[:, 0]
    assert north_red > north_blue and south_red < south_blue


def test_shape_makes_pictures_of_flat_rows(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(2, 6))
    grid = dimpipe.read(tmp_path / "x.npy", shape={"x": 2, "y": 3}, exclude=[0]).grid
    assert_array_equal(picture(grid, [0, 0, 1, 0, 0])[..., 0] > 0, [[0, 1], [0, 0], [0, 0]])
    with pytest.raises(dimpipe.DimpipeError, match="has 4 cells, but a row has 6"):
        dimpipe.read(tmp_path / "x.npy", shape={"y": 2, "x": 2})


@pytest.mark.parametrize(
    ("values", "style", "labels"),
    [
        ([0, 0.83], "percent", ["0%", "20%", "40%", "60%", "80%"]),
        ([1, 3], "whole", ["1", "2", "3"]),
        (
            [1e6, 1e6 + 0.25],
            "plain",
            [f"1,000,000{end}" for end in ("", ".05", ".1", ".15", ".2", ".25")],
        ),
        ([0.001, 1], "log", ["0.001", "0.01", "0.1", "1"]),
    ],
)
def test_ticks_are_round(values, style, labels):
    assert [label for _, label in PlotAxis.around("", values, style).ticks()] == labels
