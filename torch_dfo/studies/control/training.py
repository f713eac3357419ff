"""Trains one policy by ask and tell."""

import copy
import functools
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_dfo.optim.population import PopulationOptimizer
from torch_dfo.studies.control.episodes import RolloutFunction
from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.interrupts import raise_pending_interrupt
from torch_dfo.studies.methods import Method
from torch_dfo.studies.output import show_progress_bar
from torch_dfo.studies.settings import Settings
from torch_dfo.studies.training import Metrics, track_interruption
from torch_dfo.warnings import ConstantLossWarning

VALIDATION_EPISODES = 50
TEST_EPISODES = 100
# The policy's return fluctuates between generations. So where those have few episodes, validation
# becomes smaller rather than rarer.
_MIN_VALIDATION_INTERVAL, _MIN_VALIDATION_EPISODES = 5, 10
_TRAINING_EPISODES_PER_VALIDATION_EPISODE = 7.5


class Fitness(NamedTuple):
    """A candidate's mean return over `episodes`, less `alive_bonus` for each step."""

    episodes: int
    alive_bonus: float = 0.0
    normalize: bool = False  # whether the policy's standardization follows the training episodes


class EpisodeSeeds:
    """Episode seeds. Those for training, validation and the final test never overlap."""

    def __init__(self, seed: int) -> None:
        first = int(np.random.default_rng(seed).integers(2**30))
        self.test = range(first, first + TEST_EPISODES)
        self.validation = range(self.test.stop, self.test.stop + VALIDATION_EPISODES)

    def get_training_seeds(self, generation: int, episodes: int) -> range:
        first = self.validation.stop + generation * episodes
        return range(first, first + episodes)


@dataclass
class Run:
    """One method's training. `stopped` ends as target, budget, interrupted or failed."""

    method: Method
    policy: Policy  # the one with the highest validation return
    stopped: str = ""
    iterations: int = 0
    evaluations: int = 0
    steps: int = 0  # of the environment, in training
    seconds: float = 0.0  # of training, without validation
    train_loss: float = math.nan  # the negated fitness on the last generation's seeds
    validation_return: float = -math.inf
    test_return: float = math.nan  # on seeds unused in training and validation
    test_return_std: float = math.nan
    history: Metrics = field(default_factory=lambda: defaultdict(list))

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else math.nan

    def copy(self) -> "Run":
        return replace(self, history=defaultdict(list, {k: [*v] for k, v in self.history.items()}))

    def get_metrics(self) -> Metrics:
        """This run's entry in results.json."""
        fields = {k: v for k, v in vars(self).items() if k not in ("method", "policy")}
        return {"steps_per_second": self.steps_per_second, **fields}


class Checkpoint(NamedTuple):
    """A run between two generations."""

    run: Run
    policy: Policy  # the one that the optimizer moves
    optimizer_state: dict[str, Any]


def train_policy(
    run: Run,
    run_episodes: RolloutFunction,
    settings: Settings,
    fitness: Fitness,
    target: float,
    resumed: Checkpoint | None = None,
    keep_checkpoint: Callable[[Checkpoint], None] = lambda _: None,
) -> None:
    """Train until the validation return passes `target` or the budget ends.

    Training starts from `run.policy`, or continues `resumed`, of whose run `run` is a copy.
    """
    method, seeds = run.method, EpisodeSeeds(settings.seed)
    policy = copy.deepcopy(resumed.policy if resumed else run.policy)
    optimizer = method.build_optimizer(policy, settings.seed)
    assert isinstance(optimizer, PopulationOptimizer)
    interval, episode_count = _plan_validation(method, fitness.episodes)
    validate_policy = functools.partial(
        _validate_policy, run, policy, run_episodes, seeds.validation, episode_count, target
    )
    with (
        track_interruption(run),
        show_progress_bar(method.name) as update_progress,
        warnings.catch_warnings(),
    ):
        # Equal returns are usual at first, and the optimizers widen their search.
        warnings.simplefilter("ignore", ConstantLossWarning)
        _run_warmup(method, run.policy)
        if resumed:
            optimizer.load_state_dict(resumed.optimizer_state)
        else:
            validate_policy()
        while not run.stopped and _compute_budget_fraction(run, settings) < 1:
            raise_pending_interrupt()
            training_seeds = seeds.get_training_seeds(run.iterations, fitness.episodes)
            _run_generation(run, policy, optimizer, run_episodes, training_seeds, fitness)
            if run.iterations % interval == 0:
                validate_policy()
            keep_checkpoint(Checkpoint(run.copy(), copy.deepcopy(policy), optimizer.state_dict()))
            update_progress(
                _compute_budget_fraction(run, settings),
                f"generation {run.iterations:,}, return {run.validation_return:.4g}",
            )
        # No checkpoint has this validation, so a resumed run equals an uninterrupted one.
        if run.history["iterations"][-1] != run.iterations:
            validate_policy()
        run.stopped = run.stopped or "budget"
        returns = run_episodes(run.policy.get_stacked_weights(), seeds.test).returns[0]
        run.test_return, run.test_return_std = float(returns.mean()), float(returns.std())


def _compute_budget_fraction(run: Run, settings: Settings) -> float:
    default_iterations = math.inf if settings.seconds else run.method.iterations
    return max(
        run.iterations / (settings.iterations or default_iterations),
        run.seconds / (settings.seconds or math.inf),
    )


def _plan_validation(method: Method, episodes: int) -> tuple[int, int]:
    """The generations between two validations, and the episodes of one."""
    share = method.options["population"] * episodes / _TRAINING_EPISODES_PER_VALIDATION_EPISODE
    interval = max(math.ceil(_MIN_VALIDATION_EPISODES / share), _MIN_VALIDATION_INTERVAL)
    return interval, min(round(interval * share), VALIDATION_EPISODES)


def _run_warmup(method: Method, initial_policy: Policy) -> None:
    """Run two generations on a copy, so that `Run.seconds` excludes imports."""
    optimizer = method.build_optimizer(copy.deepcopy(initial_policy), seed=0)
    assert isinstance(optimizer, PopulationOptimizer)
    for _ in range(2):
        optimizer.tell(range(len(optimizer.ask())))


def _run_generation(
    run: Run,
    policy: Policy,
    optimizer: PopulationOptimizer,
    run_episodes: RolloutFunction,
    seeds: range,
    fitness: Fitness,
) -> None:
    start_time = time.perf_counter()
    population = optimizer.ask(policy)
    candidates, count = population.stacked, len(population)
    # The seeds are new, so the current policy is reevaluated on them.
    weights = {
        name: torch.cat([current, candidates.get(name, current.expand(count, *current.shape[1:]))])
        for name, current in policy.get_stacked_weights().items()
    }
    rollout = run_episodes(weights, seeds)
    losses = (fitness.alive_bonus * rollout.lengths - rollout.returns).mean(1)
    optimizer.tell(losses[1:], loss=losses[0])
    if fitness.normalize:
        policy.update_statistics(rollout.moments, rollout.steps, run.steps + rollout.steps)
    run.seconds += time.perf_counter() - start_time
    run.iterations += 1
    run.evaluations, run.train_loss = optimizer.report.evaluations, float(losses[0])
    run.steps += rollout.steps


def _has_passed_target(returns: np.ndarray, target: float) -> bool:
    """Repeated tests give false positives, so this requires a margin of three standard errors."""
    return bool(returns.mean() - 3 * returns.std() / math.sqrt(len(returns)) >= target)


def _validate_policy(
    run: Run,
    policy: Policy,
    run_episodes: RolloutFunction,
    seeds: range,
    episode_count: int,
    target: float,
) -> None:
    """On the first `episode_count` of `seeds`, and on all before the run may stop."""
    weights = policy.get_stacked_weights()
    returns = run_episodes(weights, seeds[:episode_count]).returns[0]
    if episode_count < len(seeds) and _has_passed_target(returns, target):
        returns = np.r_[returns, run_episodes(weights, seeds[episode_count:]).returns[0]]
    mean = float(returns.mean())
    counters = {"iterations": run.iterations, "steps": run.steps, "seconds": run.seconds}
    for key, value in (counters | {"validation_return": mean}).items():
        run.history[key].append(value)
    if _has_passed_target(returns, target):
        run.stopped = "target"
    if mean >= run.validation_return or run.stopped:
        run.policy, run.validation_return = copy.deepcopy(policy), mean
