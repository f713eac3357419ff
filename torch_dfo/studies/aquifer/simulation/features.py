"""Turns daily stresses into the nets' inputs: moving averages of stresses and of recharge."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_dfo.studies.aquifer.simulation.roles import StressRoles

# A saved model depends on these constants, so a change needs a new FORMAT_VERSION.
HALF_LIVES = (1, 3, 10, 30, 100, 300)  # days
# Amounts of water are in days of mean precipitation, so their unit does not matter.
SNOW_MODELS = {"snow at 0 °C": (0.0, 1.5), "snow at 1 °C": (1.0, 3.0)}  # threshold, melt per °C
NO_SNOW = "no snow"
SOILS = ((15.0, 0.8), (50.0, 1.6), (150.0, 1.0))  # capacity, mean potential evaporation
RECHARGE_EXPONENT = 3
MIN_FROST_SHARE = 0.02  # of the training days, for the snow models to be tried


class Signal(NamedTuple):
    """A daily series: the stress `column`, or one that `recharge_model` derives from several."""

    column: str | None
    recharge_model: str | None


@dataclass(frozen=True)
class FeatureExtractor:
    """Every feature is causal, and increases with the stress that it averages."""

    roles: StressRoles
    columns: tuple[str, ...]
    recharge_models: tuple[str, ...]
    celsius_offset: float
    celsius_factor: float
    mean_precipitation: float
    mean_evaporation: float

    def list_signals(self) -> list[Signal]:
        """In the order of `compute_signals`. Each has one feature for each of HALF_LIVES."""
        signals = [Signal(column, None) for column in self.columns]
        for model in self.recharge_models:
            signals += [Signal(None, model)] * (len(SOILS) + (model != NO_SNOW))
        return signals

    def compute_signals(self, stresses: pd.DataFrame) -> np.ndarray:
        """[day_count, signal_count]"""
        signals = [stresses[column].to_numpy() for column in self.columns]
        for model in self.recharge_models:
            # KNMI writes -1 for a trace of rain.
            water = stresses[self.roles.precipitation].clip(lower=0) / self.mean_precipitation
            if model != NO_SNOW:
                water = compute_snowmelt(water, self.get_celsius(stresses), *SNOW_MODELS[model])
                signals.append(water)
            evaporation = self.estimate_evaporation(stresses) / self.mean_evaporation
            signals += [
                compute_recharge(water, factor * evaporation, capacity)
                for capacity, factor in SOILS
            ]
        return np.column_stack(signals)

    def get_celsius(self, stresses: pd.DataFrame) -> pd.Series:
        return (stresses[self.roles.temperature] - self.celsius_offset) * self.celsius_factor

    def estimate_evaporation(self, stresses: pd.DataFrame) -> pd.Series:
        """Potential evaporation in any unit: given, else linear in temperature, else constant."""
        if self.roles.evaporation:
            return stresses[self.roles.evaporation].clip(lower=0)
        if self.roles.temperature:
            return (self.get_celsius(stresses) + 5).clip(lower=0)
        return pd.Series(1.0, stresses.index)


def compute_snowmelt(
    precipitation: pd.Series, celsius: pd.Series, threshold: float, melt_factor: float
) -> np.ndarray:
    """Rain plus melt from a degree-day snowpack. Rain turns to snow over 2 °C."""
    snowfall = precipitation * ((threshold + 1 - celsius) / 2).clip(0, 1)
    potential_melt = melt_factor * (celsius - threshold).clip(lower=0)
    # The recursion pack = max(pack + snowfall - potential_melt, 0), in closed form.
    balance = (snowfall - potential_melt).cumsum().to_numpy()
    snowpack = balance - np.minimum.accumulate(balance).clip(max=0)
    return precipitation.to_numpy() - np.diff(snowpack, prepend=0)


def compute_recharge(
    water: pd.Series | np.ndarray, evaporation: pd.Series, capacity: float
) -> np.ndarray:
    """Drainage from a soil store, of which a wetter one passes more of `water`, as in HBV."""
    moisture, recharge = 0.5, []  # as shares of capacity
    inflows, demands = (water / capacity).tolist(), (evaporation / capacity).tolist()
    for inflow, demand in zip(inflows, demands, strict=True):
        drainage = inflow * moisture**RECHARGE_EXPONENT
        moisture += inflow - drainage - demand * min(2 * moisture, 1)
        recharge.append(drainage + max(moisture - 1, 0))
        moisture = min(max(moisture, 0), 1)
    return capacity * np.array(recharge)


def compute_moving_averages(anomalies: np.ndarray) -> np.ndarray:
    """Exponential averages that start at 0: [day_count, signal_count, len(HALF_LIVES)]."""
    decays = 0.5 ** (1 / np.array(HALF_LIVES))
    averages = anomalies[:, :, None] * (1 - decays)
    for previous, current in pairwise(averages):
        current += decays * previous
    return averages
