"""Trains candidate settings under blocked cross-validation, and weights them by their errors."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_dfo.studies.aquifer.simulation.features import HALF_LIVES, FeatureExtractor
from torch_dfo.studies.aquifer.simulation.model import Member
from torch_dfo.studies.aquifer.simulation.network import Regularization, train_nets

FOLD_COUNT = 5
MAX_ROW_COUNT = 700  # heads on nearby days add time and little information
SEASON_DAYS = 90
MAX_HALF_LIVES = (300, 100)
FIRST_REGULARIZATION = Regularization(0.02, 0.2)
OTHER_REGULARIZATIONS = (
    Regularization(0.06, 1.0),
    Regularization(0.006, 0.2),
    Regularization(0.0006, 0.2),
)
FINALIST_COUNT = 4  # feature sets that are also trained with OTHER_REGULARIZATIONS
# A setting's weight is its validation error to this power. Taking the best alone validates worse.
ERROR_EXPONENT = -10
MIN_RELATIVE_WEIGHT = 0.02

Progress = Callable[[float, str], None]


class FeatureSet(NamedTuple):
    columns: tuple[str, ...]
    recharge_model: str | None
    max_half_life: int


class Candidate(NamedTuple):
    feature_set: FeatureSet
    regularization: Regularization
    member: Member
    validation_heads: Tensor  # [head_count], each from the net whose fold held it out
    validation_error: float  # mean squared, of standardized heads


def list_feature_sets(extractor: FeatureExtractor) -> list[FeatureSet]:
    roles = extractor.roles
    main = {roles.precipitation, roles.evaporation or roles.temperature, *roles.pumping}
    column_sets = [tuple(name for name in extractor.columns if name in main), extractor.columns]
    options = product(
        filter(None, dict.fromkeys(column_sets)), (None, *extractor.recharge_models), MAX_HALF_LIVES
    )
    return [FeatureSet(*option) for option in options]


def select_candidates(
    features: Tensor,
    heads: Tensor,
    days: pd.DatetimeIndex,
    extractor: FeatureExtractor,
    seed: int,
    show_progress: Progress,
) -> tuple[list[Candidate], Tensor]:
    """The candidates for standardized `heads`, best first, and their weights, which sum to 1."""
    day_numbers = (days - days[0]).days.to_numpy()
    # One head per interval, so that years with a logger do not outweigh years of manual readings.
    interval = max(1, round(day_numbers[-1] / MAX_ROW_COUNT))
    if len(days) <= MAX_ROW_COUNT / 4:
        interval = 1
    rows = torch.from_numpy(np.unique(day_numbers // interval, return_index=True)[1])
    indices = torch.arange(len(days))
    folds = (torch.searchsorted(rows, indices, right=True) - 1) * FOLD_COUNT // len(rows)
    is_training_row = folds[rows] != torch.arange(FOLD_COUNT)[:, None]
    season_indices = torch.from_numpy(day_numbers // SEASON_DAYS)[rows]
    feature_keys = list(product(extractor.list_signals(), HALF_LIVES))
    is_pumping = torch.tensor(
        [signal.column in extractor.roles.pumping for signal, _ in feature_keys]
    )

    feature_sets = list_feature_sets(extractor)
    total = len(feature_sets) + min(FINALIST_COUNT, len(feature_sets)) * len(OTHER_REGULARIZATIONS)
    candidates: list[Candidate] = []

    def add_candidate(feature_set: FeatureSet, regularization: Regularization) -> None:
        is_used = [
            half_life <= feature_set.max_half_life
            and (
                signal.column in feature_set.columns
                if signal.column
                else signal.recharge_model == feature_set.recharge_model
            )
            for signal, half_life in feature_keys
        ]
        used = torch.tensor(is_used).nonzero()[:, 0]
        nets = train_nets(
            features[rows][:, used].float(),
            heads[rows].float(),
            is_training_row,
            season_indices,
            is_pumping[used],
            regularization,
            seed=(seed * total + len(candidates)) % 2**32,
        )
        member = Member(used, nets)
        validation_heads = member.predict(features)[folds, indices]
        error = float((validation_heads - heads)[rows].square().mean())
        candidates.append(Candidate(feature_set, regularization, member, validation_heads, error))
        candidates.sort(key=lambda candidate: candidate.validation_error)
        show_progress(len(candidates) / total, f"setting {len(candidates)} of {total}")

    for feature_set in feature_sets:
        add_candidate(feature_set, FIRST_REGULARIZATION)
    for finalist, regularization in product(candidates[:FINALIST_COUNT], OTHER_REGULARIZATIONS):
        add_candidate(finalist.feature_set, regularization)
    errors = heads.new_tensor([candidate.validation_error for candidate in candidates])
    weights = (errors / errors[0]) ** ERROR_EXPONENT
    weights = weights[weights >= MIN_RELATIVE_WEIGHT]
    return candidates[: len(weights)], weights / weights.sum()
