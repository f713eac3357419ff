"""What `minimize` returns."""

from dataclasses import dataclass
from typing import Any, Literal

StopReason = Literal[
    "target", "converged", "max_evaluations", "timeout", "callback", "interrupted", "running"
]

MESSAGES: dict[StopReason, str] = {
    "target": "Reached the target.",
    "converged": "The search converged: it no longer finds a lower value.",
    "max_evaluations": "Used the whole budget of max_evaluations.",
    "timeout": "Reached the timeout.",
    "callback": "The callback stopped the search.",
    "interrupted": "The search was interrupted by KeyboardInterrupt.",
    "running": "The search is running.",
}


@dataclass(frozen=True)
class MinimizeResult:
    x: Any
    """The best point evaluated, a tensor if `x0` is one and otherwise a NumPy array."""
    fun: float
    """The function's value there."""
    nfev: int
    """Points evaluated, by calls and from traces."""
    success: bool
    """Whether the search reached its target or converged, at a finite value."""
    message: str
    reason: StopReason
    """Why the search stopped."""
    path: str
    """How the last generation was evaluated; ``"closure"`` means one call per point."""
