"""The modes of a field's anomalies, beside xeofs with Xarray on Dask."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Script, run_job

MODES = 10
JOB = {
    "steps": [
        {"regress_out": ["time.month", "time"]},
        {"weight": "coslat"},
        {"pca": {"n_components": MODES, "rotation": "varimax"}},
    ],
    "memory": "1GB",
}


def _write(folder: Path, scale: float) -> None:
    """The files, and the leading variances by Lanczos iteration on all the anomalies in memory."""
    import xarray
    from scipy.sparse.linalg import svds

    from workflows.climate.field import write_years

    write_years(folder, max(round(40 * scale), 2))
    field = xarray.open_mfdataset(sorted(folder.glob("*.nc")), engine="h5netcdf").tas
    months = field.time.dt.month.values[:, None] == np.arange(1, 13)
    basis = np.linalg.qr(np.column_stack([months, np.arange(len(months))]))[0]
    x = (field * np.sqrt(np.cos(np.radians(field.lat)))).values.reshape(len(months), -1)
    for part in np.array_split(x, 100, axis=1):
        part -= basis @ (basis.T @ part)
    variances = svds(x, MODES, tol=1e-5, return_singular_vectors=False) ** 2 / (len(x) - 1)
    np.save(folder / "variances.npy", np.sort(variances)[::-1])


def _worst_error(outcome: Outcome, folder: Path) -> float:
    return np.abs(outcome.answer / np.load(folder / "variances.npy") - 1).max()


def _with_dimpipe(folder: Path, output: Path) -> Outcome:
    import dimpipe
    from dimpipe.result.model import load_steps

    outcome = run_job(JOB | {"input": {"path": str(folder / "tas_*.nc")}}, folder, output, "*.nc")
    dimpipe.export(output / "result", output / "modes.nc")
    return Outcome(load_steps(output / "result")[-1].unrotated_variance_, passes=outcome.passes)


def _with_xeofs(folder: Path, output: Path, *, persist: bool = False) -> Outcome:
    """Without Dask, xeofs makes float64 copies of the field, which take over 19 GB."""
    import dask
    import xarray
    import xeofs
    from threadpoolctl import threadpool_limits

    dask.config.set(num_workers=JOBS)
    threadpool_limits(1)  # Dask's threads fill the cores already
    files = sorted(folder.glob("*.nc"))
    field = xarray.open_mfdataset(files, engine="h5netcdf", chunks={"time": -1}).tas
    # One pass finds the joint fit. `groupby` and then `polyfit` would take two, and longer.
    months = field.time.dt.month.values[:, None] == np.arange(1, 13)
    basis = np.linalg.qr(np.column_stack([months, np.arange(len(months))]))[0].astype("float32")
    basis = xarray.DataArray(basis, {"time": field.time}, ("time", "term"))
    basis = basis.chunk(time=field.chunksizes["time"])
    fitted = xarray.dot(basis, field, dim="time", optimize=True).compute()
    anomalies = field - xarray.dot(basis, fitted, dim="term", optimize=True)
    # `use_coslat` would turn the field into float64.
    anomalies *= np.sqrt(np.cos(np.radians(field.lat))).astype("float32")
    model = xeofs.single.EOF(MODES, center=False, check_nans=False, random_state=0)
    model.fit(anomalies.persist() if persist else anomalies, "time")
    rotated = xeofs.single.EOFRotator(MODES)
    rotated.fit(model)
    modes = {"components": rotated.components(), "scores": rotated.scores()}
    xarray.Dataset(modes).drop_attrs().to_netcdf(output / "modes.nc", engine="h5netcdf")
    return Outcome(model.explained_variance().values)


CASES = [
    Case(
        "climate-modes",
        "Ten rotated modes of the anomalies, from NetCDF to NetCDF",
        Input("climate", "40 years of days on a 1° grid, 3.8 GB in 40 files", _write),
        Measure("Worst error", _worst_error),
        [
            Script("dimpipe", _with_dimpipe),
            Script("xeofs on Dask, streamed", _with_xeofs),
            Script("xeofs on Dask, persisted", partial(_with_xeofs, persist=True)),
        ],
    )
]
