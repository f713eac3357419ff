"""The Modified Random Walk as an optimizer."""

from collections.abc import Sequence
from typing import Unpack

from torch.optim.optimizer import ParamsT

from .search import SearchOptions
from .walk import WalkOptimizer


class MRW(WalkOptimizer):
    """Modified Random Walk: tries a few changes of one weight at a time.

    ```text
    for each of the next weights_per_step weights w, in shuffled sweeps:
        for d in +0.5, -0.5, six draws from U[-1, 1], +0.05, -0.05, +0.005, -0.005:
            if loss(w + lr * d) < loss(w):
                w <- w + lr * d, and go to the next weight
    ```

    When the objective changes between steps, as on minibatches, the changes shrink to the size
    at which their gains carry over, and a step whose gain is far below the recent ones may be
    discarded.

    Args:
        params: Parameters or parameter groups.
        lr: Multiplies every change.
        weights_per_step: Weights visited in a step, or all if there are fewer.
        sizes: Each is tried up, then down: the first before the random changes, the others
            after them. A single size gives Tan and Gu's original walk.
        random_trials: The number of random changes.
        **options: See `SearchOptions`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        weights_per_step: int = 1024,
        sizes: Sequence[float] = (0.5, 0.05, 0.005),
        random_trials: int = 6,
        **options: Unpack[SearchOptions],
    ) -> None:
        own = {"weights_per_step": weights_per_step, "sizes": sizes, "random_trials": random_trials}
        super().__init__(params, lr, own, **options)
