"""Converts a state of an earlier format, as plain data, to the current one."""

from typing import Any

import numpy as np

from ..algorithms.awdo import AdaptiveCoefficients, CmaState
from ..algorithms.es_step_size import StepSizeState
from ..algorithms.step_limit import BatchStatistics
from ..core.schema import convert_to_plain_data

# For each dict of format 1, by its key: the names that format 2 gives to its entries.
_RENAMED_KEYS: dict[str, dict[str, str]] = {
    "": {
        **{"search": "algorithm_state", "layout": "requires_grad_mask", "steps": "step_count"},
        **{"responded": "loss_has_varied", "history": "verification_state"},
        **{"trail": "line_search_state", "gains": "recent_cost_decreases"},
    },
    "history": {"ages": "step_counts_by_graph"},
    "search": {
        **{"visits": "visit_count", "widening": "plateau_scale", "survival": "gain_retention"},
        **{"moves": "update_count", "travel": "cumulative_step", "unchecked": "unevaluated_step"},
        **{"churn": "objective_change_rate", "spread": "sample_radius", "wins": "win_count"},
        **{"challenger": "pending_best_index", "tuning": "cma_state"},
    },
    "survival": {
        **{"start": "start_cost", "end": "end_cost"},
        **{"changes": "change_count", "steady": "unchanged_count"},
    },
    "trail": {"course": "direction_state", "promise": "predicted_cost_change"},
    "course": {"size": "squared_norm"},
    "curvature": {"moves": "steps", "changes": "gradient_differences"},
}


def _rename_keys(value: Any, key: str = "") -> Any:
    if not isinstance(value, dict):
        return value
    names = _RENAMED_KEYS.get(key, {})
    return {names.get(name, name): _rename_keys(item, name) for name, item in value.items()}


def _replay_rank_history(tuning: dict[str, Any], seed: int) -> CmaState:
    """Format 1 has the ranks that CMA-ES was told since its last restart, and not its state."""
    state = CmaState(tuning["restarts"], tuning["mean"], tuning["spread"])
    coefficients = AdaptiveCoefficients()
    for ranks in tuning["log"]:
        state = coefficients.record_ranks(state, seed, np.array(ranks))
    return state


def migrate_from_format_1(optimizer_state: dict[str, Any]) -> dict[str, Any]:
    optimizer_state = _rename_keys(optimizer_state)
    for state in filter(
        None, (optimizer_state.get("algorithm_state"), optimizer_state.get("line_search_state"))
    ):
        state["batch_statistics"] = BatchStatistics()
        if "sigma" in state:
            state |= {"mean": state.pop("centre"), "previous_cost": float("nan")}
            state |= {"alignment": 0.0, "is_move_reverted": False}
            fields = ("sigma", "update_count", "objective_change_rate", "batch_statistics")
            state["distance"] = float(state["cumulative_step"].norm())
            state["step_size"] = StepSizeState(*map(state.pop, fields))
        elif "visit_count" in state:
            state |= {"rejected_visit_count": 0, "stalled_sweep_count": 0}
        elif "positions" in state:
            state |= {"box_center": state.pop("centre"), "stall_count": 0, "restart_count": 0}
        if state.get("cma_state") is not None:
            state["cma_state"] = _replay_rank_history(state["cma_state"], optimizer_state["seed"])
    return convert_to_plain_data({"pending_generation": None} | optimizer_state)
