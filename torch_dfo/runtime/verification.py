"""When to compare a trace and a backend with the real closure, and what counts as agreement."""

import math
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from ..core.diagnostics import warn_once
from ..core.parameters import ParameterVector
from ..core.tolerance import are_losses_close, get_magnitude
from ..core.torch_compat import get_op_name
from ..warnings import StatefulClosureWarning
from .plan_cache import CachedGraph

#: How many of a backend's results a verification compares with plain replays.
SAMPLED_CANDIDATE_COUNT, SAMPLED_TRIAL_COUNT = 5, 32
_MAX_INTERVAL = 64  # in steps
_MAX_GRAPH_COUNT = 64
_REJECTED = -1
# After these, a difference in the last bit can become a whole step in the loss.
_DISCONTINUOUS_OPS = {
    *("argmax", "argmin", "max", "min", "topk", "sort", "sign", "sgn", "heaviside", "bucketize"),
    *("round", "floor", "ceil", "trunc", "eq", "ne", "lt", "le", "gt", "ge"),
    "call_with_random_state",
}


class VerificationState(TypedDict):
    """What earlier steps found out about the closure.

    It is checkpointed, so that a resumed run verifies on the same steps.
    """

    step_counts_by_graph: dict[str, int]  # by digest
    repeatable: bool | None  # whether two calls at the same weights agreed; None until tested
    warned: list[str]


def create_verification_state() -> VerificationState:
    return VerificationState(step_counts_by_graph={}, repeatable=None, warned=[])


def is_graph_rejected(state: VerificationState, cached: CachedGraph) -> bool:
    return state["step_counts_by_graph"].get(cached.digest) == _REJECTED


def is_verification_due(state: VerificationState, cached: CachedGraph) -> bool:
    """On a graph's steps 1, 2, 4, ... 64, and on every 64th after that."""
    step_number = state["step_counts_by_graph"].get(cached.digest, 0) + 1
    return step_number & (step_number - 1) == 0 or step_number % _MAX_INTERVAL == 0


def record_step(state: VerificationState, cached: CachedGraph, is_rejected: bool = False) -> None:
    counts = dict(state["step_counts_by_graph"])
    step_count = counts.pop(cached.digest, 0)
    counts[cached.digest] = _REJECTED if is_rejected else step_count + 1
    state["step_counts_by_graph"] = dict([*counts.items()][-_MAX_GRAPH_COUNT:])


def record_repeatability(
    state: VerificationState, first: float, second: float, rtol: float
) -> bool:
    """Takes two losses from the same weights and random state, averaged over the ranks."""
    state["repeatable"] = are_losses_close(first, second, rtol * abs(first))
    return bool(state["repeatable"])


def warn_stateful(state: VerificationState, consequence: str) -> None:
    message = (
        "the closure gave two losses for the same weights and random state, so it is stateful or "
        "noisy. Fetch the batch, or copy the carried state, before defining the closure "
        "(x, y = next(loader), then def closure(): ...), and seed a simulator inside it. "
    )
    warn_once(state, StatefulClosureWarning, message + consequence)


def make_verification_point(weights: ParameterVector, start: Tensor, scale: float) -> Tensor:
    """Weights that all differ from `start`: with one weight moved, most wrong traces pass.

    Each moves away from zero, since a change of sign may leave the closure's domain.
    """
    fractions = scale * np.random.default_rng(0).uniform(0.02, 0.1, weights.count)
    offset = torch.copysign(start.abs().clamp(min=0.2) * weights.create_tensor(fractions), start)
    outward = weights.constrain(start + offset)
    return torch.where(outward == start, weights.constrain(start - offset), outward)


def sample_indices(count: int, sample_size: int) -> list[int]:
    """Up to `sample_size` indices below `count`, the same in every process."""
    return np.random.default_rng(0).permutation(count)[:sample_size].tolist()


def _is_discontinuous(cached: CachedGraph) -> bool:
    return any(get_op_name(node.target) in _DISCONTINUOUS_OPS for node in cached.graph.nodes)


def verify_losses(
    cached: CachedGraph, start: float, actual: list[float], replayed: list[float], claimed: float
) -> bool:
    """Compares the closure's `actual` losses with plain replays, and the last with a backend's."""
    atol = cached.tolerance * get_magnitude(start, *actual)
    if not all(are_losses_close(*pair, atol) for pair in zip(actual, replayed, strict=True)):
        return False
    # A backend does other arithmetic, and a loss near zero is made of terms that are not.
    atol += cached.tolerance / 10 + get_magnitude(actual[-1] - start) / 100
    return are_losses_close(actual[-1], claimed, atol) or _is_discontinuous(cached)


def _estimate_rounding_error(cached: CachedGraph, loss: float) -> float:
    """A generous bound for a loss near `loss`."""
    return cached.tolerance * (10 * get_magnitude(loss) + 0.1)


def are_most_losses_close(
    cached: CachedGraph, start: float, replayed: list[float], claimed: list[float]
) -> bool:
    """Compares a backend's losses with plain replays. A minority may cross a discontinuity."""
    atol, origin = _estimate_rounding_error(cached, start), start if math.isfinite(start) else 0.0
    pairs = zip(replayed, claimed, strict=True)
    close_count = sum(
        are_losses_close(a, b, atol + get_magnitude(a - origin) / 4) for a, b in pairs
    )
    return 2 * close_count >= len(replayed)


def has_missed_decrease(cached: CachedGraph, start: float, cost_changes: list[float]) -> bool:
    """Whether the replayed `cost_changes` of rejected trials contradict their rejection."""
    atol = _estimate_rounding_error(cached, start)
    decrease_count = sum(-math.inf < change < -atol for change in cost_changes)
    return decrease_count > _is_discontinuous(cached)  # rounding may take one trial across
