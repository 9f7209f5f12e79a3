"""Which patterns does a temperature vary in, apart from its seasons and its trend?

Generates daily maps (3.8 GB by default), finds their rotated modes within 1 GB, and writes the
modes as NetCDF. It needs Xarray.
"""

import argparse
from pathlib import Path

import xarray

import dimpipe
from workflows.climate.field import write_years

JOB = Path(__file__).with_name("job.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m workflows.climate", description=__doc__)
    parser.add_argument("--years", type=int, default=40)
    parser.add_argument("--degrees", type=float, default=1.0, help="the side of a cell")
    parser.add_argument("--folder", type=Path, default=JOB.with_name("data"))
    options = parser.parse_args()
    folder = options.folder.absolute()
    fields = folder / f"{options.years}-years-{options.degrees:g}-degrees"
    write_years(fields, options.years, options.degrees)

    paths = {"input.path": fields / "tas_*.nc", "output": folder / "modes"}
    result = dimpipe.run(JOB, paths, overwrite=True)
    dimpipe.export(result, folder / "modes.nc", overwrite=True)
    print(result, xarray.load_dataset(folder / "modes.nc"), sep="\n\n")


if __name__ == "__main__":
    main()
