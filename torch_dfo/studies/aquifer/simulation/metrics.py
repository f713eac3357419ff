"""Measures of fit, and the objectives that are built from them."""

from enum import StrEnum

import pandas as pd
import torch
from torch import Tensor


class Objective(StrEnum):
    RMSE = "rmse"
    KGE = "kge"
    THRESHOLD = "threshold"


def compute_rmse(simulated: Tensor, observed: Tensor) -> Tensor:
    return (simulated - observed).square().mean().sqrt()


def compute_kge(simulated: Tensor, observed: Tensor, bias_scale: Tensor) -> Tensor:
    """Kling-Gupta efficiency. Its usual form has the observed mean as `bias_scale`."""
    simulated_std, observed_std = simulated.std(correction=0), observed.std(correction=0)
    covariance = ((simulated - simulated.mean()) * (observed - observed.mean())).mean()
    terms = [
        covariance / (simulated_std * observed_std) - 1,
        simulated_std / observed_std - 1,
        (simulated.mean() - observed.mean()) / bias_scale,
    ]
    return 1 - torch.stack(terms).norm()


def count_misjudged_days(simulated: Tensor, observed: Tensor, threshold: float) -> Tensor:
    return ((simulated < threshold) != (observed < threshold)).sum()


def compute_metrics(table: pd.DataFrame, threshold: float) -> dict[str, float]:
    """Compare `table`'s columns simulated and observed, and lower and upper if it has them."""
    table = table.dropna()
    simulated, observed = (
        torch.from_numpy(table[name].to_numpy(copy=True)) for name in ("simulated", "observed")
    )
    rmse = compute_rmse(simulated, observed)
    metrics = {
        "heads": len(table),
        "nse": float(1 - rmse**2 / observed.var(correction=0)),
        "kge": float(compute_kge(simulated, observed, bias_scale=observed.mean())),
        "rmse": float(rmse),
        "misjudged_days": int(count_misjudged_days(simulated, observed, threshold)),
    }
    if "lower" in table:
        metrics["coverage"] = float(
            table["observed"].between(table["lower"], table["upper"]).mean()
        )
    return metrics
