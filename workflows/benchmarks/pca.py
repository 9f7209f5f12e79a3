"""PCA: fit 32 components and write the reduced rows to Zarr."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Command, Outcome, Script, Stopwatch
from workflows.benchmarks.encoding import rows_array, store_rows, write_rows

COMPONENTS = 32


def prepare_dense(shape: tuple[int, int], chunks: tuple[int, int], folder: Path, scale: float):
    import numpy as np
    import scipy.sparse.linalg
    import zarr

    from workflows.synthetic import write_dense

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


def prepare_sparse(folder: Path, scale: float):
    import numpy as np
    import scipy.sparse

    from workflows.synthetic import sparse_counts

    x = sparse_counts((round(300_000 * scale), 20_000), 0.02)
    scipy.sparse.save_npz(folder / "x.npz", x, compressed=False)
    np.save(folder / "variances.npy", sparse_variances(x))


def sparse_variances(x):
    """The oracle: ARPACK in float64."""
    import numpy as np
    from scipy.sparse.linalg import LinearOperator, eigsh

    x = x.astype(float)
    (rows, columns), mean = x.shape, np.asarray(x.mean(axis=0)).ravel()
    scatter = LinearOperator((columns,) * 2, lambda v: x.T @ (x @ v) - rows * mean * (mean @ v))
    values = eigsh(scatter, COMPONENTS, tol=1e-9, return_eigenvectors=False)
    return np.sort(values)[::-1] / (rows - 1)


def worst_error(folder: Path, variances) -> float:
    import numpy as np

    return np.abs(np.asarray(variances) / np.load(folder / "variances.npy") - 1).max()


def pca_command(file: str = "x.zarr", name: str = "dimpipe", memory: str | None = "1GB") -> Command:
    steps = [{"pca": {"n_components": COMPONENTS}}]
    return Command(
        f"{name}, `memory: {memory}`" if memory else name,
        lambda folder: {"input": str(folder / file), "steps": steps, "memory": memory},
        lambda pipeline: pipeline[-1].explained_variance_,
    )


def dimpipe_fit(folder: Path, output: Path) -> Outcome:
    import zarr

    import dimpipe

    pca = dimpipe.PCA(COMPONENTS)
    with Stopwatch() as watch, dimpipe.settings(memory="1GB") as session:
        pca.fit(zarr.open_array(folder / "x.zarr"))
    return Outcome(pca.explained_variance_, len(session.passes), watch.seconds)


def sklearn_fit(folder: Path, output: Path) -> Outcome:
    import zarr
    from sklearn.decomposition import PCA

    with Stopwatch() as watch:
        pca = PCA(COMPONENTS, copy=False).fit(zarr.open_array(folder / "x.zarr")[:])
    return Outcome(pca.explained_variance_, 1, watch.seconds)


def sklearn_whole(folder: Path, output: Path, **options) -> Outcome:
    import zarr
    from sklearn.decomposition import PCA

    pca = PCA(COMPONENTS, copy=False, random_state=0, **options)
    scores = pca.fit_transform(zarr.open_array(folder / "x.zarr")[:])
    write_rows(output / "scores.zarr", scores)
    return Outcome(pca.explained_variance_, 1)


def incremental(folder: Path, output: Path) -> Outcome:
    import zarr
    from sklearn.decomposition import IncrementalPCA

    x, pca = zarr.open_array(folder / "x.zarr"), IncrementalPCA(COMPONENTS)
    bands = [slice(top, top + x.chunks[0]) for top in range(0, x.shape[0], x.chunks[0])]
    for band in bands:
        pca.partial_fit(x[band])
    scores = rows_array(output / "scores.zarr", (x.shape[0], COMPONENTS), x.chunks[0], x.dtype)
    for band in bands:
        scores[band] = pca.transform(x[band])
    return Outcome(pca.explained_variance_, 2)


def one_blas_thread():
    """Dask's threads already fill the cores; without this its contestants are slower."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)


def dask_covariance(folder: Path, output: Path) -> Outcome:
    import dask
    import dask.array as da
    import numpy as np

    one_blas_thread()
    x = da.from_zarr(folder / "x.zarr")
    mean, covariance = dask.compute(x.mean(axis=0), da.cov(x, rowvar=False))
    values, vectors = np.linalg.eigh(covariance)
    axes = vectors[:, ::-1][:, :COMPONENTS].astype(x.dtype)
    store_rows(output / "scores.zarr", (x - mean) @ axes)
    return Outcome(values[::-1][:COMPONENTS], 2)


def dask_ml(folder: Path, output: Path, **options) -> Outcome:
    import dask.array as da
    from dask_ml.decomposition import PCA

    one_blas_thread()
    x = da.from_zarr(folder / "x.zarr")
    pca = PCA(COMPONENTS, random_state=0, **options).fit(x)
    store_rows(output / "scores.zarr", pca.transform(x))
    return Outcome(pca.explained_variance_)


def compressed(folder: Path, output: Path, **options) -> Outcome:
    import dask
    import dask.array as da

    one_blas_thread()
    x = da.from_zarr(folder / "x.zarr")
    left, singular, _ = da.linalg.svd_compressed(
        x - x.mean(axis=0), COMPONENTS, iterator="QR", seed=0, coerce_signs=False, **options
    )
    writing = store_rows(output / "scores.zarr", (left * singular).astype(x.dtype), compute=False)
    singular, _ = dask.compute(singular, writing)
    return Outcome(singular**2 / (x.shape[0] - 1))


def sparse_api(folder: Path, output: Path, ours: bool) -> Outcome:
    import scipy.sparse

    x = scipy.sparse.load_npz(folder / "x.npz")
    if not ours:
        from sklearn.decomposition import PCA

        with Stopwatch() as watch:
            pca = PCA(COMPONENTS, copy=False, random_state=0)
            pca.fit_transform(x)
        return Outcome(pca.explained_variance_, None, watch.seconds)
    import dimpipe

    pca = dimpipe.PCA(COMPONENTS)
    with Stopwatch() as watch, dimpipe.settings() as session:
        pca.fit_transform(x)
    return Outcome(pca.explained_variance_, len(session.passes), watch.seconds)


def randomized_peers(default_iterations: int, wide_iterations: int) -> list[Script]:
    """Each with about the iterations that 1e-4 takes: at its own oversampling, and at ours."""
    peers = []
    for spare, iterations in ((10, default_iterations), (32, wide_iterations)):
        setting = f"{iterations} iterations, {spare} spare vectors"
        whole = partial(sklearn_whole, svd_solver="randomized", iterated_power=iterations)
        blockwise = partial(compressed, n_power_iter=iterations, n_oversamples=spare)
        peers += [
            Script(f"scikit-learn, {setting}", partial(whole, n_oversamples=spare), slow=True),
            Script(f"`svd_compressed`, {setting}", blockwise, slow=spare == 10),
        ]
    return peers


CASES = [
    Case(
        "tall",
        "PCA, 2,000,000 x 512",
        partial(prepare_dense, (2_000_000, 512), (16_384, 512)),
        worst_error,
        [
            pca_command(),
            Script("scikit-learn, loaded whole", sklearn_whole),
            Script("`dask.array.cov`, then `eigh`", dask_covariance),
            Script("dask-ml, defaults", dask_ml, slow=True),
            Script("`IncrementalPCA`", incremental, slow=True),
        ],
    ),
    Case(
        "tall-fit",
        "PCA, 2,000,000 x 512, the fit alone, in Python",
        None,
        worst_error,
        [Script("dimpipe", dimpipe_fit), Script("scikit-learn, loaded whole", sklearn_fit)],
        data="tall",
    ),
    Case(
        "square",
        "PCA, 40,000 x 12,000",
        partial(prepare_dense, (40_000, 12_000), (1000, 12_000)),
        worst_error,
        [pca_command(memory=None), pca_command(), *randomized_peers(16, 6)],
    ),
    Case(
        "wide",
        "PCA, 2,000 x 250,000, chunked by columns",
        partial(prepare_dense, (2000, 250_000), (2000, 4096)),
        worst_error,
        [pca_command(memory=None), pca_command(), *randomized_peers(13, 6)],
    ),
    Case(
        "sparse",
        "PCA, 300,000 x 20,000 CSR, 2% filled, `fit_transform` in Python",
        prepare_sparse,
        worst_error,
        [
            Script("dimpipe", partial(sparse_api, ours=True)),
            Script("scikit-learn", partial(sparse_api, ours=False), slow=True),
        ],
    ),
    Case(
        "huge",
        "PCA, 10,000,000 x 512 (20 GB)",
        partial(prepare_dense, (10_000_000, 512), (16_384, 512)),
        worst_error,
        [pca_command()],
    ),
]
