"""Decides from names and units which stress is precipitation, evaporation, and so on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from torch_dfo.studies.aquifer.options import find_columns, split_unit
from torch_dfo.studies.settings import StudyError

# For each role, patterns for a word of the name, the most specific first. They cover the column
# names of E-OBS, KNMI, DWD, NOAA and Daymet.
NAME_PATTERNS = {
    "precipitation": (r"rain\w*|prec\w*|prcp|ppt|neerslag|niederschlag|rr|rd|rsk", r"rh|pr|p|tp"),
    "evaporation": (r"evap\w*|verdamping|verdunstung|p?et[0op]?|ev24|pe", r"e"),
    "temperature": (r"tg|tave|tavg|tmean|tmk|t2m|tas", r"temp\w*|t", r"tmax|tx|tmin|tn"),
    "pumping": (r"pump\w*|abstraction\w*|extraction\w*|withdrawal\w*|onttrekking|entnahme",),
}
VOLUME_UNIT = r"(?i)m\^?[3³]|m?l|m?gal\w*|af|acre.?f\w*t|.*(/|per )\s*(month|mo)"
RATE_UNIT = r"(?i).*((/|per )\s*(d|day|h|hr|hour|min|s)|[dhs]\^?-1)"


@dataclass(frozen=True)
class StressRoles:
    """Labels of stress columns. A column without a role still is an input of the model."""

    precipitation: str | None
    evaporation: str | None
    temperature: str | None
    pumping: tuple[str, ...]
    totals: tuple[str, ...]  # amounts per time step, where the other columns are rates or states

    def format_summary(self) -> str:
        roles = {
            "precipitation": self.precipitation,
            "evaporation": self.evaporation,
            "temperature": self.temperature,
            "pumping, which cannot raise the head": " and ".join(self.pumping),
        }
        return "Roles: " + "; ".join(f"{role}: {name or 'none'}" for role, name in roles.items())


def assign_roles(
    stresses: Mapping[str, pd.Series],
    named: Mapping[str, str | None],
    pumping: Sequence[str],
    totals: Sequence[str],
    rates: Sequence[str],
) -> StressRoles:
    """Take the roles in `named` and `pumping`, and infer the others. "none" leaves one empty."""
    labels = list(stresses)

    def find_all(names: Sequence[str], option: str) -> list[str]:
        return [label for name in names for label in find_columns(name, labels, option)]

    given = {
        role: [] if name.casefold() == "none" else find_all([name], f"--{role}")[:1]
        for role, name in named.items()
        if name
    }
    if pumping:
        names = [name for name in pumping if name.casefold() != "none"]
        given["pumping"] = list(dict.fromkeys(find_all(names, "--pumping")))
    taken = [label for group in given.values() for label in group]
    if len(set(taken)) < len(taken):
        raise StudyError(f"{max(taken, key=taken.count)!r} is named for two roles")
    for role in ("pumping", "precipitation", "evaporation", "temperature"):
        if role not in given:
            free = {label: stresses[label] for label in labels if label not in taken}
            given[role] = _match_names(role, free)[: None if role == "pumping" else 1]
            taken += given[role]
    for label in given["pumping"]:
        if stresses[label].max() <= 0 and stresses[label].min() < 0:
            raise StudyError(f"pumping {label!r} is never positive; give extraction as positive")

    weather = [label for role in ("precipitation", "evaporation") for label in given[role]]
    weather += _match_names("precipitation", stresses)
    are_totals = {
        label: bool(re.fullmatch(VOLUME_UNIT, unit := split_unit(label)[1]))
        or (label in weather and not re.fullmatch(RATE_UNIT, unit))
        for label in labels
    }
    are_totals |= dict.fromkeys(find_all(totals, "--totals"), True)
    are_totals |= dict.fromkeys(find_all(rates, "--rates"), False)
    return StressRoles(
        precipitation=next(iter(given["precipitation"]), None),
        evaporation=next(iter(given["evaporation"]), None),
        temperature=next(iter(given["temperature"]), None),
        pumping=tuple(given["pumping"]),
        totals=tuple(filter(are_totals.__getitem__, labels)),
    )


def _match_names(role: str, stresses: Mapping[str, pd.Series]) -> list[str]:
    matches = []
    for pattern in NAME_PATTERNS[role]:
        for label, series in stresses.items():
            words = re.split(r"[\W_]+", split_unit(label)[0].casefold())
            # "rh" and "p" can also be humidity and pressure, which are never near zero.
            is_plausible = role != "precipitation" or series.min() < series.mean() / 2
            is_plausible &= role != "evaporation" or series.mean() > 0
            if is_plausible and any(re.fullmatch(pattern, word) for word in words):
                matches.append(label)
    return matches


def infer_celsius_conversion(label: str, temperature: pd.Series) -> tuple[str, float, float]:
    """The unit of daily `temperature`, and the `offset` and `factor` in (T - offset) * factor."""
    unit = re.sub(r"deg\w*|[°º\s]", "", split_unit(label)[1].casefold())
    low, high = temperature.quantile([0.02, 0.98])
    # Tropical temperatures in 0.1 °C have the range of kelvins, but are integers.
    if unit in ("k", "kelvin") or (low > 200 and high < 325 and (temperature % 1).any()):
        return "K", 273.15, 1.0
    if unit in ("f", "fahrenheit") or (not unit and 46 < high < 115):
        return "°F", 32.0, 5 / 9
    return ("0.1 °C", 0.0, 0.1) if high > 60 else ("°C", 0.0, 1.0)
