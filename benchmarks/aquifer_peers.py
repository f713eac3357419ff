"""Simulated heads on three public wells: ``aquifer fit`` against Pastas.

    python benchmarks/aquifer_peers.py DATA_DIRECTORY

docs/groundwater-benchmark.md lists the files. Every model is fitted to the same training heads and
scored on the same later ones. Seconds cover fitting and simulating, without imports.
"""

import argparse
import importlib.util
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torch_dfo.studies.aquifer import fit_model
from torch_dfo.studies.aquifer.options import InputFiles
from torch_dfo.studies.aquifer.samples import read_daily_series
from torch_dfo.studies.aquifer.simulation.metrics import compute_metrics
from torch_dfo.studies.output import print_message, print_table

SAN_ANTONIO_LATITUDE = np.radians(29.5)
PASTAS_MODELS = ("linear", "FlexModel", "FlexModel with snow")


@dataclass(frozen=True)
class Well:
    name: str
    training_heads: pd.Series
    test_heads: pd.Series
    stresses: pd.DataFrame  # as in the files
    # The same in Pastas' units: precipitation and evaporation in mm/day, temperature in °C.
    pastas_stresses: pd.DataFrame


def read_well(directory: Path, heads: str, *stresses: str) -> tuple[pd.Series, pd.DataFrame]:
    series = read_daily_series(InputFiles([directory / heads], [directory / s for s in stresses]))
    return series.heads.iloc[:, 0], series.inputs.dropna()


def estimate_hargreaves_evaporation(celsius: pd.DataFrame, latitude: float) -> pd.Series:
    """In mm/day, from mean, highest and lowest temperature: FAO-56, equations 21 and 52."""
    mean, high, low = (column for _, column in celsius.items())
    angle = 2 * np.pi * celsius.index.day_of_year.to_numpy() / 365
    declination = 0.409 * np.sin(angle - 1.39)
    sunset = np.arccos(-np.tan(latitude) * np.tan(declination))
    geometry = sunset * np.sin(latitude) * np.sin(declination)
    geometry += np.cos(latitude) * np.cos(declination) * np.sin(sunset)
    radiation = 37.586 * (1 + 0.033 * np.cos(angle)) * geometry
    return 0.0023 * (mean + 17.8) * (high - low).clip(lower=0) ** 0.5 * 0.408 * radiation


def load_wells(directory: Path) -> Iterator[Well]:
    heads, stresses = read_well(directory / "challenge", "heads_full.csv", "input_data.csv")
    converted = stresses.rename(columns={"rr": "prec", "et": "evap", "tg": "temp"})
    germany = Well("Germany", heads[:"2016"], heads["2017":], stresses, converted)
    yield germany
    yield replace(germany, name="Germany, every 14th head", training_heads=heads[:"2016"][::14])

    heads, stresses = read_well(directory / "edwards", "j17.csv", "TX417945_8515.csv")
    celsius = (stresses[["TAVE (F)", "TMAX (F)", "TMIN (F)"]] - 32) / 1.8
    evaporation = estimate_hargreaves_evaporation(celsius, SAN_ANTONIO_LATITUDE)
    converted = pd.DataFrame({"prec": 25.4 * stresses["PRCP (in)"], "evap": evaporation})
    yield Well("Edwards", heads["1990":"2008"], heads["2009":"2014"], stresses, converted)

    names = [f"{name}_wellex.csv" for name in ("head", "prec", "evap", "well")]
    heads, stresses = read_well(directory / "pastas", *names)
    converted = (stresses * [1000, 1000, 1]).set_axis(["prec", "evap", "well"], axis=1)
    yield Well("Pumping well", heads[:"2014"], heads["2015":], stresses, converted)


def simulate_own(well: Well, seed: int) -> pd.DataFrame:
    pumping = well.stresses.columns.intersection(["Well"])
    return fit_model(well.training_heads, well.stresses, pumping=list(pumping), seed=seed).table


def simulate_pastas(well: Well, variant: str, has_noise_model: bool) -> pd.DataFrame:
    import pastas as ps

    ps.set_log_level("ERROR")
    stresses, has_snow = well.pastas_stresses.asfreq("D"), "snow" in variant
    model = ps.Model(well.training_heads)
    ps.RechargeModel(
        model,
        prec=stresses["prec"],
        evap=stresses["evap"],
        temp=stresses["temp"] if has_snow else None,
        rfunc=ps.Gamma(),
        recharge=ps.rch.Linear() if variant == "linear" else ps.rch.FlexModel(snow=has_snow),
        name="recharge",
    )
    if "well" in stresses:
        ps.StressModel(model, stresses["well"], ps.Hantush(), "well", up=False, settings="well")
    model.solve(report=False)
    if has_noise_model:  # It starts from the plain solution.
        ps.ArNoiseModel(model)
        model.solve(initial=False, report=False)
    first_day, last_day = well.test_heads.index[[0, -1]]
    return model.simulate(tmin=first_day, tmax=last_day).to_frame("simulated")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=1, help="fits of torch_dfo, from seed 0")
    options = parser.parse_args()
    has_pastas = importlib.util.find_spec("pastas") is not None
    if not has_pastas:
        print_message("Skipping Pastas: the package pastas is not installed.")
    for index, well in enumerate(load_wells(options.data_directory)):
        jobs = {f"torch_dfo, seed {seed}": (simulate_own, seed) for seed in range(options.seeds)}
        for variant in PASTAS_MODELS if has_pastas else ():
            if "snow" not in variant or "temp" in well.pastas_stresses:
                jobs[f"Pastas {variant}"] = (simulate_pastas, variant, False)
                jobs[f"Pastas {variant}, AR(1)"] = (simulate_pastas, variant, True)
        rows = []
        for name, (simulate, *arguments) in jobs.items():
            if index == 0:  # Imports and compilation stay out of the seconds.
                simulate(replace(well, training_heads=well.training_heads[-400:]), *arguments)
            started = time.perf_counter()
            table = simulate(well, *arguments)
            seconds = time.perf_counter() - started
            table = table.loc[well.test_heads.index].assign(observed=well.test_heads)
            metrics = compute_metrics(table, threshold=well.training_heads.median())
            coverage = f"{metrics['coverage']:.1%}" if "coverage" in metrics else ""
            scores = [f"{metrics[key]:.3f}" for key in ("nse", "kge", "rmse")]
            rows.append([name, *scores, coverage, f"{seconds:.1f}"])
        header = ["Model", "NSE", "KGE", "RMSE", "Band coverage", "Seconds"]
        print_table(f"{well.name}: {len(well.test_heads):,} test heads", header, rows)


if __name__ == "__main__":
    main()
