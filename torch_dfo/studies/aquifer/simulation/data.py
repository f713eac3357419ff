"""Checks the heads, stresses and options of a fit, before anything is trained or written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import pandas as pd

from torch_dfo.studies.aquifer.simulation import alignment
from torch_dfo.studies.aquifer.simulation.features import (
    MIN_FROST_SHARE,
    NO_SNOW,
    SNOW_MODELS,
    FeatureExtractor,
)
from torch_dfo.studies.aquifer.simulation.metrics import Objective
from torch_dfo.studies.aquifer.simulation.roles import (
    StressRoles,
    assign_roles,
    infer_celsius_conversion,
)
from torch_dfo.studies.settings import StudyError

MIN_TRAINING_HEADS = 20
DEFAULT_THRESHOLD_QUANTILE = 0.2
WARM_UP_DAYS = 365
# 72019 is the USGS parameter code for depth to water.
DEPTH_HEADING = r"(?i)depth|below (land|ground|surface)|\bdtw\b|bgl|72019|abstich"


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of ``torch-dfo aquifer fit``, under the same names."""

    pumping: Sequence[str] | str = ()
    precipitation: str | None = None
    evaporation: str | None = None
    temperature: str | None = None
    totals: Sequence[str] | str = ()
    rates: Sequence[str] | str = ()
    depth: bool = False
    test_from: date | str | None = None
    objective: str = Objective.RMSE
    threshold: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class TrainingData:
    """Daily series. Nothing but `test_heads` depends on a head from `test_from` on."""

    training_heads: pd.Series
    test_heads: pd.Series
    stresses: pd.DataFrame
    extractor: FeatureExtractor
    utc_offset: float | None
    objective: Objective
    threshold: float
    seed: int
    notes: list[str]


def prepare_training_data(
    heads: pd.Series, stresses: alignment.Stresses, options: FitOptions
) -> TrainingData:
    if options.objective not in list(Objective):
        raise StudyError(
            f"--objective must be one of {', '.join(Objective)}, not {options.objective!r}"
        )
    if options.threshold is not None and not math.isfinite(options.threshold):
        raise StudyError(f"--threshold must be finite, not {options.threshold}")
    if isinstance(heads, pd.DataFrame):
        if heads.shape[1] != 1:
            raise StudyError(f"a model is for one well, but the heads are: {list(heads)}")
        heads = heads.iloc[:, 0]
    heads = _convert_depths(alignment.validate_series(heads, "heads"), options.depth)
    series = alignment.validate_stresses(stresses)
    named = {
        role: getattr(options, role) for role in ("precipitation", "evaporation", "temperature")
    }
    name_lists = (options.pumping, options.totals, options.rates)
    roles = assign_roles(series, named, *([x] if isinstance(x, str) else x for x in name_lists))
    utc_offset = alignment.find_utc_offset([heads, *series.values()])
    heads, head_note = alignment.align_heads(heads, utc_offset)
    daily, stress_notes = alignment.align_stresses(series, roles.totals, roles.pumping, utc_offset)
    notes = [head_note, *stress_notes]
    training_heads, test_heads = _split_heads(heads, daily.index, options.test_from, notes)
    extractor = _build_extractor(
        daily[training_heads.index[0] : training_heads.index[-1]], roles, notes
    )

    threshold = options.threshold
    if threshold is None:
        threshold = float(training_heads.quantile(DEFAULT_THRESHOLD_QUANTILE))
    elif not training_heads.min() < threshold <= training_heads.max():
        raise StudyError(
            f"--threshold {threshold:g} is outside the training heads, which range from "
            f"{training_heads.min():g} to {training_heads.max():g}"
        )
    return TrainingData(
        training_heads=training_heads,
        test_heads=test_heads,
        stresses=daily[list(extractor.columns)],
        extractor=extractor,
        utc_offset=utc_offset,
        objective=Objective(options.objective),
        threshold=threshold,
        seed=options.seed,
        notes=notes,
    )


def _convert_depths(heads: pd.Series, is_depth: bool) -> pd.Series:
    name = "head" if heads.name is None else str(heads.name)
    if is_depth:
        return -heads.rename(f"minus {name}")
    if re.search(DEPTH_HEADING, name) and heads.median() > 0:
        raise StudyError(
            f"{name!r} seems to be a depth to water, which pumping increases. Give --depth to "
            "simulate its negative, or rename the column if it is a head."
        )
    return heads.rename(name)


def _split_heads(
    heads: pd.Series, days: pd.DatetimeIndex, test_from: date | str | None, notes: list[str]
) -> tuple[pd.Series, pd.Series]:
    """The training and the test heads, on those of their days that are among `days`."""
    covered = heads[days[0] : days[-1]]
    if len(covered) < len(heads):
        notes.append(f"Heads left out for lying outside those days: {len(heads) - len(covered):,}")
    is_test = covered.index > days[-1]
    if test_from is not None:
        first_test_day = pd.Timestamp(test_from).tz_localize(None).normalize()
        is_test = covered.index >= first_test_day
        if len(covered) and not is_test.any():
            raise StudyError(
                f"--test-from {first_test_day:%F} is after the last head that has stresses, "
                f"on {covered.index[-1]:%F}"
            )
    training_heads = covered[~is_test]
    if len(training_heads) < MIN_TRAINING_HEADS:
        raise StudyError(
            f"{len(training_heads)} heads are left for training, and {MIN_TRAINING_HEADS} are "
            f"needed. The heads run from {heads.index[0]:%F} to {heads.index[-1]:%F}, and the "
            f"stresses from {days[0]:%F} to {days[-1]:%F}."
            + (" Check --test-from." if is_test.any() else "")
        )
    if training_heads.nunique() == 1:
        raise StudyError(f"every training head equals {training_heads.iloc[0]:g}")
    if (lead := (training_heads.index[0] - days[0]).days) < WARM_UP_DAYS:
        notes.append(
            f"The stresses start only {lead} days before the heads, so the first year's "
            "simulation assumes average stresses before that."
        )
    return training_heads, covered[is_test]


def _build_extractor(
    training: pd.DataFrame, roles: StressRoles, notes: list[str]
) -> FeatureExtractor:
    constant = list(training.columns[training.nunique() == 1])
    for name in constant:
        if name in roles.pumping or len(constant) == len(training.columns):
            raise StudyError(
                f"stress {name!r} is {training[name].iloc[0]:g} throughout the training period, "
                "so its effect cannot be learned"
            )
        notes.append(f"Left out for being constant in training: {name}")
    unset: dict[str, Any] = {role: None for role, name in vars(roles).items() if name in constant}
    roles = replace(roles, **unset)
    notes.append(roles.format_summary())
    offset, factor, recharge_models = 0.0, 1.0, [NO_SNOW] if roles.precipitation else []
    if roles.temperature:
        unit, offset, factor = infer_celsius_conversion(
            roles.temperature, training[roles.temperature]
        )
        frost_share = (training[roles.temperature] < offset).mean()
        notes.append(
            f"  {roles.temperature} is in {unit}, and below 0 °C on {frost_share:.0%} of days"
        )
        if roles.precipitation and frost_share >= MIN_FROST_SHARE:
            recharge_models += SNOW_MODELS
    # Sorted, so that the order of files and columns does not change the initial weights.
    columns = tuple(sorted(training.columns.difference(constant), key=str.casefold))
    extractor = FeatureExtractor(roles, columns, tuple(recharge_models), offset, factor, 1.0, 1.0)
    if not roles.precipitation:
        return extractor
    return replace(
        extractor,
        mean_precipitation=float(training[roles.precipitation].clip(lower=0).mean()) or 1.0,
        mean_evaporation=float(extractor.estimate_evaporation(training).mean()) or 1.0,
    )
