"""A net together with the scaling between it and the data's own units."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from torch_dfo.studies.nets import build_sigmoid_net
from torch_dfo.studies.storage import load_model, save_model

FORMAT_VERSION = 2


def build_logistic_net(sizes: Sequence[int], seed: int = 0) -> nn.Sequential:
    """Logistic units in every layer, the last included, with weights from U[−0.5, 0.5]."""
    return build_sigmoid_net(sizes, max_weight=0.5, seed=seed).append(nn.Sigmoid())


class Scaling(NamedTuple):
    """Maps each named column's range in the training split to [0, 1]."""

    names: list[str]
    low: Tensor  # float64, so that a head of 374.761 m keeps its millimeters
    span: Tensor

    @classmethod
    def fit(cls, training_rows: pd.DataFrame) -> "Scaling":
        low, high = torch.tensor(training_rows.to_numpy().copy()).aminmax(dim=0)
        return cls(list(training_rows), low, high - low)

    def transform(self, rows: pd.DataFrame) -> Tensor:
        return ((torch.tensor(rows[self.names].to_numpy().copy()) - self.low) / self.span).float()

    def inverse_transform(self, scaled: Tensor, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame((scaled.cpu() * self.span + self.low).numpy(), index, self.names)


@dataclass(frozen=True)
class HeadModel:
    """Predicts the day's change of head at each well."""

    net: nn.Module
    features: Scaling
    head_changes: Scaling

    @property
    def sizes(self) -> list[int]:
        widths = [layer.out_features for layer in self.net.children() if type(layer) is nn.Linear]
        return [len(self.features.names), *widths]

    @torch.no_grad()
    def predict(self, features: pd.DataFrame) -> pd.DataFrame:
        """The changes in the head's units, from columns `features.names` in their own units."""
        inputs = self.features.transform(features).to(next(self.net.parameters()).device)
        return self.head_changes.inverse_transform(self.net(inputs), features.index)

    def save(self, path: Path) -> None:
        content = {
            "sizes": self.sizes,
            "weights": self.net.state_dict(),
            "features": self.features._asdict(),
            "head_changes": self.head_changes._asdict(),
        }
        save_model(path, "HeadModel", FORMAT_VERSION, content)

    @classmethod
    def load(cls, path: Path | str) -> "HeadModel":
        def build(content: dict[str, Any]) -> HeadModel:
            net = build_logistic_net(content["sizes"])
            net.load_state_dict(content["weights"])
            key = "changes" if content["format_version"] == 1 else "head_changes"
            return cls(net, Scaling(**content["features"]), Scaling(**content[key]))

        return load_model(path, "HeadModel", FORMAT_VERSION, build)
