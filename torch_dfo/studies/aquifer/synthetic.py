"""An invented karst aquifer, for trying the study without files."""

import numpy as np
import pandas as pd

from torch_dfo.studies.aquifer.samples import DailySeries

NOTE = "SIMULATED DATA: an invented karst aquifer. Give --head and --inputs to use your own."


def generate_series(years: int = 8) -> DailySeries:
    """Daily weather, pumping and the head at one well. The series is the same on every call.

    Rain fills the soil, and what overflows enters a fast conduit. The conduit feeds the slow rock
    matrix, in which the well stands, and which loses water to a spring and to the pumps.
    """
    random = np.random.default_rng(0)
    days = pd.date_range("2001-01-01", periods=365 * years, name="date")
    summer = -np.cos(2 * np.pi * (days.day_of_year.to_numpy() - 20) / 365.25)
    temperature = 17 + 9 * summer + random.normal(0, 2, len(days))
    is_wet = random.random(len(days)) < 0.25 - 0.15 * summer
    rain = is_wet * random.gamma(0.8, 14, len(days))
    pumps_run = random.random(len(days)) < 0.85
    pumping = pumps_run * (4000 + 2000 * summer + random.normal(0, 400, len(days)))

    soil, conduit, head = 10.0, 0.0, 18.0  # mm, mm, m
    heads = []
    for rained, warmth, pumped in zip(rain, temperature, pumping, strict=True):
        soil = max(soil + rained - 0.12 * warmth, 0)
        recharge = max(soil - 15, 0)
        soil -= recharge
        inflow = 0.45 * (conduit + recharge)
        conduit += recharge - inflow
        spring = 0.004 * max(head - 14, 0) ** 1.5
        head += 0.03 * inflow - spring - 8e-6 * pumped
        heads.append(head)

    measured = heads + random.normal(0, 0.005, len(days))
    inputs = {"rain (mm)": rain, "temperature (°C)": temperature, "pumping (m³)": pumping}
    return DailySeries(
        pd.DataFrame({"simulated head (m)": measured}, days), pd.DataFrame(inputs, days), [NOTE]
    )
