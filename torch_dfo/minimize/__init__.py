"""Minimizes a function, without a training loop."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from ..optim.validation import is_finite, validate_count, validate_option
from ..warnings import ConstantLossWarning, NonFiniteLossWarning, SlowPathWarning
from .inputs import convert_bounds, convert_start
from .methods import OPTIMIZER_CLASSES, run_default_method, run_single_method
from .objective import Limits, Objective, SearchStopped, TraceRejected
from .result import MinimizeResult

__all__ = ["MinimizeResult", "minimize"]


def minimize(
    function: Callable[[Any], Any],
    x0: Any,
    *,
    method: str | type | None = None,
    bounds: Any = None,
    max_evaluations: int | None = None,
    target: float | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    callback: Callable[[MinimizeResult], object] | None = None,
) -> MinimizeResult:
    """Searches for the lowest value of `function`, and returns the best point that it evaluated.

    Ctrl-C ends the search, and also returns that point.

    Args:
        function: Maps a value like `x0` to a scalar. If `x0` is a tensor, the function is traced
            where possible, and is then called far less often than `nfev`.
        x0: The starting point: a tensor, or a NumPy array or anything that converts to one.
        method: ``"CMAES"``, ``"MRW"``, ``"ES"``, ``"AWDO"``, ``"WDO"`` or one of those classes.
            By default, Newton's method from finite differences for up to 16 variables, then
            CMA-ES with restarts, and MRW from each new best minimum.
        bounds: ``(low, high)`` as for the optimizers; or SciPy's list of ``(low, high)`` tuples,
            or its ``Bounds``.
        max_evaluations: Never exceeded. Without it or `timeout`, it is 5,000 n + 100 n² for n
            variables.
        target: Stop at a value this low or lower, and not on convergence.
        timeout: Stop after this many seconds, once the current evaluation has finished.
        seed: Fixes all draws. By default it comes from torch's generator.
        callback: Receives the result so far after each generation or sweep. It stops the search
            by returning True or raising `StopIteration`.
    """
    validate_option(callable(function), "function", function, "a callable")
    validate_option(callback is None or callable(callback), "callback", callback, "a callable")
    name = str(getattr(method, "__name__", method)).upper().replace("-", "")
    is_known = method is None or name in OPTIMIZER_CLASSES
    validate_option(is_known, "method", method, f"None or one of {[*OPTIMIZER_CLASSES]}")
    start = convert_start(x0)
    limits = _parse_limits(max_evaluations, target, timeout, start.numel())
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    validate_count("seed", seed, 0)
    bounds = convert_bounds(bounds, start)
    objective = Objective(function, start, bounds, torch.is_tensor(x0), limits, callback)
    try:
        with warnings.catch_warnings():
            # Their advice is about closures. The result's `path` and `message` have the facts.
            for category in (ConstantLossWarning, NonFiniteLossWarning, SlowPathWarning):
                warnings.simplefilter("ignore", category)
            try:
                _run_search(objective, OPTIMIZER_CLASSES.get(name), np.random.default_rng(seed))
            except SearchStopped as stopped:
                return objective.create_result(stopped.reason)
    except KeyboardInterrupt:
        return objective.create_result("interrupted")
    except Exception as error:
        if math.isfinite((result := objective.create_result("running")).fun):
            error.add_note(f"minimize had reached {result.fun!r} at x = {result.x.tolist()}")
        raise


def _run_search(objective: Objective, cls: type | None, rng: np.random.Generator) -> NoReturn:
    objective.evaluate_start()
    while True:
        with contextlib.suppress(TraceRejected):
            if cls is None:
                run_default_method(objective, rng)
            else:
                run_single_method(cls, objective, rng)
            objective.stop_search("converged")


def _parse_limits(max_evaluations: Any, target: Any, timeout: Any, variable_count: int) -> Limits:
    validate_option(target is None or is_finite(target), "target", target, "a finite number")
    is_valid = timeout is None or (is_finite(timeout) and timeout > 0)
    validate_option(is_valid, "timeout", timeout, "a positive number of seconds")
    if max_evaluations is None:
        max_evaluations = math.inf if timeout else (5000 + 100 * variable_count) * variable_count
    else:
        if is_finite(max_evaluations) and isinstance(max_evaluations, float):  # such as 1e4
            max_evaluations = int(max_evaluations)
        validate_count("max_evaluations", max_evaluations, 1)
    return Limits(
        max_evaluations, -math.inf if target is None else float(target), float(timeout or math.inf)
    )
