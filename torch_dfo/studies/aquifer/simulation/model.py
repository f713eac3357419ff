"""The fitted model: an ensemble of nets, with everything needed to run it on other stresses."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_dfo.studies.aquifer.simulation.features import (
    FeatureExtractor,
    compute_moving_averages,
)
from torch_dfo.studies.aquifer.simulation.network import NetStack
from torch_dfo.studies.aquifer.simulation.roles import StressRoles
from torch_dfo.studies.storage import load_model, save_model

FORMAT_VERSION = 1


class Normalization(NamedTuple):
    """Statistics of the training period."""

    signal_means: Tensor  # [signal_count]; also the moving averages' initial values
    feature_means: Tensor  # [feature_count]
    feature_stds: Tensor  # [feature_count]

    def compute_features(self, signals: np.ndarray) -> Tensor:
        averages = compute_moving_averages(signals - self.signal_means.numpy())
        return (torch.from_numpy(averages).flatten(1) - self.feature_means) / self.feature_stds


class Member(NamedTuple):
    """The nets of one setting, one for each validation fold."""

    feature_indices: Tensor
    nets: NetStack

    def predict(self, features: Tensor) -> Tensor:
        """[fold_count, row_count], in standard deviations of the head."""
        return self.nets.predict(features[:, self.feature_indices])


@dataclass(frozen=True)
class AquiferModel:
    """Simulates the head at one well. `fit_model` builds it and `simulate_heads` runs it."""

    extractor: FeatureExtractor
    normalization: Normalization
    members: list[Member]
    member_weights: Tensor  # [member_count], in the head's units; never negative
    head_offset: float
    band_offsets: tuple[float, float]
    head_name: str
    utc_offset: float | None  # hours
    stresses: pd.DataFrame  # daily, as given to fit_model
    training_rows: tuple[int, int]  # of `stresses`: the first and one past the last

    def predict(self, signals: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """The head on `rows` of the `signals` from `extractor.compute_signals`."""
        features = self.normalization.compute_features(signals)[rows]
        heads = torch.tensor(self.head_offset, dtype=torch.float64, device="cpu")
        for member, weight in zip(self.members, self.member_weights, strict=True):
            heads = heads + weight * member.predict(features).mean(0)
        return heads.numpy()

    def save(self, path: Path | str) -> None:
        content = vars(self) | {
            "extractor": asdict(self.extractor),
            "normalization": self.normalization._asdict(),
            "members": [(member.feature_indices, member.nets._asdict()) for member in self.members],
            "stresses": torch.from_numpy(self.stresses.to_numpy().copy()),
        }
        first_day = f"{self.stresses.index[0]:%F}"
        save_model(path, "AquiferModel", FORMAT_VERSION, {"model": content, "first_day": first_day})

    @classmethod
    def load(cls, path: Path | str) -> "AquiferModel":
        def build(saved: dict[str, Any]) -> AquiferModel:
            content = saved["model"]
            roles = StressRoles(**content["extractor"]["roles"])
            extractor = FeatureExtractor(**content["extractor"] | {"roles": roles})
            values = content["stresses"].numpy()
            days = pd.date_range(saved["first_day"], periods=len(values), name="date", unit="s")
            converted = {
                "extractor": extractor,
                "normalization": Normalization(**content["normalization"]),
                "members": [
                    Member(indices, NetStack(**nets)) for indices, nets in content["members"]
                ],
                "stresses": pd.DataFrame(values, days, list(extractor.columns)),
            }
            return cls(**content | converted)

        return load_model(path, "AquiferModel", FORMAT_VERSION, build)
