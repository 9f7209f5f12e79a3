"""PCA, SVD and covariance. A tuned case fits 32 components and writes the reduced rows to Zarr."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.cases.preprocessing import DOUBLES, RMS
from benchmarks.contestants import (
    JOBS,
    Command,
    Dimpipe,
    Peer,
    Script,
    encoding,
    from_steps,
    load_fit_write,
    sklearn,
    sklearn_peer,
    survey_case,
)
from benchmarks.inputs import dense_input, generated, save_arrays, words_input
from benchmarks.process import Stopwatch
from benchmarks.synthetic import sparse_counts, write_dense

COMPONENTS = 32
STEP = {"pca": {"n_components": COMPONENTS}}


def write_store(shape: tuple[int, int], chunks: tuple[int, int], folder: Path, scale: float):
    import scipy.sparse.linalg
    import zarr

    shape = tuple(size if size <= 2000 else max(round(size * scale), 200) for size in shape)
    write_dense(folder / "x.zarr", shape, chunks)
    # The oracle: the float64 scatter or Gram matrix, whichever is smaller.
    x, square = zarr.open_array(folder / "x.zarr"), np.zeros((min(shape),) * 2)
    if shape[0] < shape[1]:
        for left in range(0, shape[1], chunks[1]):
            band = x[:, left : left + chunks[1]].astype(float)
            band -= band.mean(axis=0)
            square += band @ band.T
    else:
        origin, total, step = x[:100].mean(axis=0, dtype=float), 0, max(chunks[0], 8000)
        for top in range(0, shape[0], step):
            band = x[top : top + step] - origin
            square += band.T @ band
            total += band.sum(axis=0)
        square -= np.outer(total, total / shape[0])
    values = scipy.sparse.linalg.eigsh(square, COMPONENTS, return_eigenvectors=False)
    np.save(folder / "variances.npy", np.sort(values)[::-1] / (shape[0] - 1))


def _write_sparse(folder: Path, scale: float):
    x = sparse_counts((round(300_000 * scale), 20_000), 0.02)
    save_arrays(folder, x)
    np.save(folder / "variances.npy", sparse_variances(x))


def sparse_variances(x):
    """The oracle: ARPACK in float64."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    x = x.astype(float)
    (rows, columns), mean = x.shape, np.asarray(x.mean(axis=0)).ravel()
    scatter = LinearOperator((columns,) * 2, lambda v: x.T @ (x @ v) - rows * mean * (mean @ v))
    values = eigsh(scatter, COMPONENTS, tol=1e-9, return_eigenvectors=False)
    return np.sort(values)[::-1] / (rows - 1)


def _worst_error(outcome: Outcome, folder: Path) -> float:
    """The answer is a model, or its variances."""
    variances = getattr(outcome.answer, "explained_variance_", outcome.answer)
    return np.abs(variances / np.load(folder / "variances.npy") - 1).max()


ERROR = Measure("Error", _worst_error)
# Of the reduced rows, in float64: more is better, and the optimum is the same for all.
VARIANCE = Measure("Variance", lambda outcome, folder: outcome.rows.var(axis=0, dtype=float).sum())
TRACE = Measure("Trace", lambda outcome, folder: outcome.answer.covariance_.trace())


def pca_command(file: str = "x.zarr", name: str = "dimpipe", memory: str | None = "1GB") -> Command:
    name = f"{name}, `memory: {memory}`" if memory else name
    return Command(name, {"steps": [STEP], "memory": memory}, file)


def _open_store(folder: Path):
    import zarr

    return zarr.open_array(folder / "x.zarr"), None


def _sklearn_pca(**options):
    return sklearn("decomposition.PCA", COMPONENTS, copy=False, random_state=0, **options)


def _empty_scores(output: Path, x, height: int):
    """An array for the reduced rows, to be filled a chunk of this many at a time."""
    import zarr

    layout = {"shape": (x.shape[0], COMPONENTS), "chunks": (height, COMPONENTS), "dtype": x.dtype}
    return zarr.create_array(output / "scores.zarr", **layout, **encoding())


def scatter_of(block: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The count, sums and products, by BLAS alone. That is accurate while the means are small."""
    return len(block), np.ones(len(block), block.dtype) @ block, block.T @ block


def eigenpairs_of(scatters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and the leading variances and axes, from each block's `scatter_of`, in float64."""
    count = total = square = 0
    for rows, sums, products in scatters:
        count, total = count + rows, total + sums.astype(float)
        square += products.astype(float, copy=False)
    values, vectors = np.linalg.eigh(square - np.outer(total, total / count))
    return total / count, values[::-1][:COMPONENTS] / (count - 1), vectors[:, ::-1][:, :COMPONENTS]


def _map_bands(function, rows: int, height: int = 16_384):
    """A thread for each core, each with BLAS to itself: quicker than BLAS's own threads."""
    from threadpoolctl import threadpool_limits

    bands = [slice(top, min(top + height, rows)) for top in range(0, rows, height)]
    with threadpool_limits(1), ThreadPoolExecutor(JOBS) as pool:
        yield from pool.map(function, bands)


def _blas(folder: Path, output: Path) -> Outcome:
    x = _open_store(folder)[0][:]
    with Stopwatch() as watch:
        variances = eigenpairs_of(_map_bands(lambda band: scatter_of(x[band]), len(x)))[1]
    return Outcome(variances, {"fit": watch.seconds}, passes=1)


def _tensorstore(folder: Path, output: Path, write: bool = False) -> Outcome:
    """The fit alone; or with `write`, the whole job."""
    import tensorstore

    def opened(path: Path, metadata=None, **options):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        spec |= {"metadata": metadata or {}, "context": {"file_io_sync": False}}
        return tensorstore.open(spec, **options).result()

    with Stopwatch() as watch:
        x = opened(folder / "x.zarr")
        rows, height = x.shape[0], x.chunk_layout.read_chunk.shape[0]
        scatters = _map_bands(lambda band: scatter_of(x[band].read().result()), rows, height)
        mean, variances, axes = eigenpairs_of(scatters)
    if not write:
        return Outcome(variances, {"fit": watch.seconds}, passes=1)
    scores = opened(
        output / "scores.zarr",
        {"codecs": ["bytes", "crc32c"]},
        create=True,
        dtype=x.dtype,
        shape=(rows, COMPONENTS),
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=(height, COMPONENTS)),
    )
    offset, axes = (one.astype(x.dtype.numpy_dtype) for one in (mean @ axes, axes))

    def project(band: slice) -> None:
        scores[band] = x[band].read().result() @ axes - offset

    list(_map_bands(project, rows, height))
    return Outcome(variances, passes=2)


def _dask_array(folder: Path):
    import dask.array as da
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)  # Dask's threads already fill the cores; without this it is slower
    return da.from_zarr(folder / "x.zarr")


def _store_scores(output: Path, scores, **options):
    """Writes a Dask array, whose blocks become the chunks."""
    array = _empty_scores(output, scores, scores.chunksize[0])
    return scores.rechunk(array.chunks).store(array, lock=False, **options)


def _svd_compressed(folder: Path, output: Path, **options) -> Outcome:
    import dask.array as da

    x = _dask_array(folder)
    left, singular, _ = da.linalg.svd_compressed(
        x - x.mean(axis=0), COMPONENTS, iterator="QR", seed=0, coerce_signs=False, **options
    )
    writing = _store_scores(output, (left * singular).astype(x.dtype), compute=False)
    singular, _ = da.compute(singular, writing)
    return Outcome(singular**2 / (x.shape[0] - 1))


def _store(name: str, shape: tuple[int, int], chunks: tuple[int, int]) -> Input:
    title = f"{shape[0]:,} x {shape[1]:,} float32, chunks of {chunks[0]:,} x {chunks[1]:,}"
    return Input(name, title, partial(write_store, shape, chunks))


def _randomized_case(data: Input, iterations_by_spare: dict[int, int]) -> Case:
    """Peers get about the iterations that 1e-4 takes: at their own oversampling, and at ours."""
    contestants = [pca_command(memory=None), pca_command()]
    for spare, iterations in iterations_by_spare.items():
        setting = f"{iterations} iterations, {spare} spare vectors"
        whole = _sklearn_pca(
            svd_solver="randomized", iterated_power=iterations, n_oversamples=spare
        )
        blockwise = partial(_svd_compressed, n_power_iter=iterations, n_oversamples=spare)
        contestants += [
            Script(f"scikit-learn, {setting}", partial(load_fit_write, whole)),
            Script(f"`svd_compressed`, {setting}", blockwise),
        ]
    return Case(data.name, "PCA", data, ERROR, contestants)


def _noise(rows: int):
    return np.random.default_rng(0).standard_normal((rows, 5_000), np.float32)


def _scaled_pca():
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), PCA(0.9, svd_solver="covariance_eigh", copy=False))


def _in_batches(build, folder: Path, output: Path) -> Outcome:
    """`partial_fit` on each chunk of rows, which are in memory beforehand."""
    x, model = _open_store(folder)[0], build()
    batches = [x[top : top + x.chunks[0]] for top in range(0, x.shape[0], x.chunks[0])]
    with Stopwatch() as watch:
        for batch in batches:
            model.partial_fit(batch)
    return Outcome(model, {"fit": watch.seconds})


def _pca(data: Input, size: int, solver="auto", theirs="auto", commands=True, **options) -> Case:
    peer = sklearn_peer("decomposition.PCA", n_components=size, svd_solver=theirs, random_state=0)
    name, title = f"pca-{Path(data.name).name}", f"`pca` {size}"
    if solver != "auto":
        name, title = f"{name}-{solver}", f"{title}, {solver}"
    steps = [{"pca": {"n_components": size, "solver": solver}}]
    return survey_case(name, title, data, steps, peer, VARIANCE, commands=commands, **options)


def _svd(name: str, data: Input) -> Case:
    peer = sklearn_peer("decomposition.TruncatedSVD", True, n_components=40, random_state=0)
    steps = [{"svd": {"n_components": 40}}]
    return survey_case(name, "`svd` 40", data, steps, peer, RMS, commands=True)


TALL = _store("tall", (2_000_000, 512), (16_384, 512))
MILLION = _store("million", (1_000_000, 512), (16_384, 512))
BYTES = dense_input("bytes", 200_000, 900, "uint8")
WORDS = words_input("words", 200_000, 60_000)

CASES = [
    Case(
        "tall",
        "PCA",
        TALL,
        ERROR,
        [pca_command(), Script("TensorStore with BLAS", partial(_tensorstore, write=True))],
    ),
    Case(
        "tall-fit",
        "PCA, the fit alone",
        TALL,
        ERROR,
        [
            Dimpipe("dimpipe", from_steps(STEP), from_file=True, settings={"memory": "1GB"}),
            Script("TensorStore with BLAS", _tensorstore),
        ],
    ),
    Case(
        "pca-memory",
        "PCA fit, in memory",
        MILLION,
        ERROR,
        [Dimpipe("dimpipe", from_steps(STEP)), Script("BLAS alone", _blas)],
    ),
    Case(
        "pca-zarr",
        "PCA fit, from Zarr",
        MILLION,
        ERROR,
        [
            Dimpipe("dimpipe", from_steps(STEP), from_file=True),
            Script("TensorStore with BLAS", _tensorstore),
        ],
    ),
    Case(
        "partial-fit",
        "PCA, `partial_fit` on batches of 16,384 rows",
        _store("batches", (327_680, 512), (16_384, 512)),
        ERROR,
        [
            Script("dimpipe", partial(_in_batches, from_steps(STEP))),
            Script(
                "`IncrementalPCA`",
                partial(_in_batches, sklearn("decomposition.IncrementalPCA", COMPONENTS)),
            ),
        ],
    ),
    _randomized_case(_store("square", (40_000, 12_000), (1000, 12_000)), {10: 16, 32: 6}),
    _randomized_case(_store("wide", (2000, 250_000), (2000, 4096)), {10: 13, 32: 6}),
    Case(
        "sparse",
        "PCA, `fit_transform`",
        Input("sparse", "300,000 x 20,000 CSR, 2% filled", _write_sparse),
        ERROR,
        [
            Dimpipe("dimpipe", from_steps(STEP), rows_from_fit=True),
            Peer("scikit-learn", _sklearn_pca(), rows_from_fit=True),
        ],
    ),
    Case("huge", "PCA", _store("huge", (10_000_000, 512), (16_384, 512)), ERROR, [pca_command()]),
    survey_case(
        "covariance",
        "`covariance`",
        BYTES,
        ["covariance"],
        sklearn_peer("covariance.EmpiricalCovariance", store_precision=False),
        TRACE,
        transform=False,
        commands=True,
        output={"rows": False},
    ),
    _pca(dense_input("small", 700, 45, "float64"), 5),
    _pca(DOUBLES, 20),
    _pca(BYTES, 50),
    _pca(dense_input("narrow", 6_000_000, 12, "float32"), 3),
    _pca(dense_input("square", 7_000, 6_000, "float64"), 25),
    _pca(dense_input("wide", 600, 120_000, "float32", (50, 120_000)), 10),
    _pca(dense_input("tiny-chunks", 300_000, 80, "float32", (40, 80)), 10, from_file=True),
    _pca(dense_input("one-chunk", 500_000, 200, "int16", (500_000, 200)), 10, from_file=True),
    _pca(dense_input("by-column", 400_000, 250, "float32", (400_000, 1)), 10, from_file=True),
    _pca(WORDS, 40),
    _pca(words_input("few-words", 400_000, 1_500), 20, theirs="covariance_eigh"),
    _pca(words_input("books", 3_000, 400_000, 1_500), 20, commands=False),
    _pca(
        generated("noise", "8,000 x 5,000 float32 noise", 8_000, _noise),
        10,
        theirs="arpack",
        commands=False,
    ),
    _pca(DOUBLES, 20, "tsqr", "full", commands=False),
    survey_case(
        "pca-standardized",
        "`standardize`, `pca` 0.9",
        DOUBLES,
        ["standardize", {"pca": {"n_components": 0.9}}],
        Peer("`StandardScaler`, `PCA`", _scaled_pca),
        VARIANCE,
        commands=True,
    ),
    _svd("svd-words", WORDS),
    _svd("svd-bytes", BYTES),
]
