"""Single weights, on any graph and device: cache the activations, and replay what follows."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core.candidates import CoordinateResult, CoordinateTrials, DenseCandidates, Evaluation
from ...core.parameters import ParameterVector
from ...core.torch_compat import iterate_tensors
from ...passes.dependencies import find_dependent_nodes, find_external_values
from ...tracing.functionalization import call_with_random_state, call_with_shape, run_assertion
from ...tracing.graph import Graph, Node, Value
from ...tracing.trace import Trace
from ..base import BoundPlan, PlanRequest, SearchContext, Unsupported
from ..coordinate_search import search_on_host
from ..loop import evaluate_in_loop, unpack_outputs
from ..replay import REPLAY_ERRORS, Replay, enter_replay_mode, pack_outputs
from ..vmap import BoundVmapPlan, VmapBackend, VmapPlan
from .batched_trials import BatchedTrials
from .device_selection import fetch_result, select_trial
from .slice_updates import ADDITIVE_OPERATIONS, SliceUpdate, TrialValues, create_element_index

# Below this many bytes per operation, a trial costs less than the Python around it.
_SMALL_RESULT_BYTES = 4096
# Most visits end at one of the first trials, so on a CPU these are evaluated one by one.
_LIKELY_TRIAL_COUNT = 2
_MAX_USE_COUNT = 3  # of a parameter that goes through slice updates


def should_use_slice_updates(graph: Graph) -> bool:
    """In half precision an update rounds so unlike the closure that its gains would not be real."""
    if any(node.dtype in (torch.float16, torch.bfloat16) for node in graph.nodes):
        return False
    return any(node.nbytes >= _SMALL_RESULT_BYTES for node in (*graph.parameters, *graph.nodes))


def _is_very_small(graph: Graph) -> bool:
    """Also false if vmap is known to fail."""
    nodes = (*graph.parameters, *graph.nodes)
    can_vmap = {call_with_random_state, call_with_shape, run_assertion}.isdisjoint(
        n.target for n in nodes
    )
    return can_vmap and all(node.nbytes < _SMALL_RESULT_BYTES for node in nodes)


@dataclass(frozen=True)
class IncrementalBackend:
    # By default, both follow from the graph and the device.
    use_slice_updates: bool | None = None
    select_on_device: bool | None = None

    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> "IncrementalPlan | Unsupported":
        if request.query_type is not CoordinateTrials:
            return Unsupported("")
        trial_bytes = max(sum(node.nbytes for node in (*graph.parameters, *graph.nodes)), 1)
        if 2 * trial_bytes > request.memory_budget:  # the cache and one trial
            return Unsupported(
                f"caching activations needs {2 * trial_bytes:,} bytes, but "
                f"{request.memory_budget:,} bytes of memory_budget remain"
            )
        use_slices, on_device = self.use_slice_updates, self.select_on_device
        if on_device is None:  # a transfer costs more than trials that turn out to be unneeded
            on_device = weights.device.type != "cpu"
        batched_plan = None
        if use_slices is None and not on_device and _is_very_small(graph):
            count = request.memory_budget // trial_bytes
            dense = request._replace(
                query_type=DenseCandidates, candidate_count=count, compile=False
            )
            batched_plan = VmapBackend(fold=False).build_plan(graph, weights, dense)
        return IncrementalPlan(
            graph,
            should_use_slice_updates(graph) if use_slices is None else use_slices,
            on_device and request.rank_count == 1,
            request.memory_budget // trial_bytes - 1,
            batched_plan if isinstance(batched_plan, VmapPlan) else None,
        )


@dataclass(frozen=True)
class IncrementalPlan:
    graph: Graph
    use_slice_updates: bool
    select_on_device: bool
    max_chunk_size: int
    batched_plan: VmapPlan | None
    _replays: dict[tuple[Node | None, int], Replay] = field(default_factory=dict)
    _dependent_nodes: dict[Node | None, list[Node]] = field(default_factory=dict)

    def get_dependent_nodes(self, parameter: Node | None) -> list[Node]:
        """All nodes for None."""
        if parameter not in self._dependent_nodes:
            nodes = find_dependent_nodes(self.graph, parameter) if parameter else self.graph.nodes
            self._dependent_nodes[parameter] = nodes
        return self._dependent_nodes[parameter]

    def replay_nodes(
        self, parameter: Node | None, first_index: int, lookup: Callable[[Any], Any]
    ) -> Iterable[tuple[Node, Any]]:
        """The values of the nodes that depend on `parameter`, from `first_index` on."""
        nodes = self.get_dependent_nodes(parameter)[first_index:]
        if (replay := self._replays.get((parameter, first_index))) is None:
            replay = Replay(find_external_values(nodes), nodes, nodes)
            self._replays[parameter, first_index] = replay
        return zip(nodes, replay.run(*map(lookup, replay.inputs)), strict=True)

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> BoundPlan:
        return BoundIncrementalPlan(self, trace, weights)


@dataclass
class BoundIncrementalPlan(BoundPlan):
    plan: IncrementalPlan
    trace: Trace
    weights: ParameterVector
    path = "incremental"

    def search_coordinates(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult:
        if self.plan.batched_plan is not None:
            plan = BoundVmapPlan(self.plan.batched_plan, self.trace, self.weights)
            return search_on_host(
                trials, context, BatchedTrials(plan, context.start, trials.values.shape[1])
            )
        with enter_replay_mode():
            if self.plan.select_on_device:
                cache = ActivationCache(self.plan, self.trace, self.weights, context.start)
                if (result := cache.search_on_device(trials, context)) is not None:
                    return result
            cache = ActivationCache(self.plan, self.trace, self.weights, context.start)
            return search_on_host(trials, context, cache)


class ActivationCache:
    """Every value of the graph at the accepted weights. Use it under `enter_replay_mode`."""

    def __init__(
        self, plan: IncrementalPlan, trace: Trace, weights: ParameterVector, start: Tensor
    ) -> None:
        self._plan, self._graph, self._weights = plan, plan.graph, weights
        self._values: dict[Value, Any] = {}  # empty once a replay of accepted weights has failed
        with contextlib.suppress(*REPLAY_ERRORS):
            params = [part.clone() for part in weights.split(start)]
            inputs = (*plan.graph.parameters, *plan.graph.placeholders)
            values = dict[Value, Any](zip(inputs, (*params, *trace.inputs), strict=True))
            self._values = values | dict(plan.replay_nodes(None, 0, values.__getitem__))
        self._use_slice_updates = plan.use_slice_updates and self._are_sums_finite()
        self._parameter: Node = plan.graph.loss  # with `_position`, the weight being visited
        self._position: tuple[int, ...] = ()
        self._is_first_visit = True
        self._sliced_node_count = 0  # how many of the dependent nodes go through slice updates
        self._mask: Tensor | None = None
        self._has_small_results = False
        self._can_vmap = True
        self._last_trial: tuple[Tensor, TrialValues] | None = None
        self._current_outputs: list[float] | None = None

    def _are_sums_finite(self) -> bool:
        """An additive update cannot remove NaN or infinity, which an activation may have hidden."""
        nodes = (node for node in self._graph.nodes if node.target in ADDITIVE_OPERATIONS)
        sums = [self._values[node].sum() for node in nodes if self._values]
        flags = [total.isfinite().to(self._weights.device) for total in sums]
        return not flags or bool(torch.stack(flags).all())

    def _pack_outputs(self, lookup: Callable[[Node], Tensor]) -> Tensor:
        return pack_outputs(*map(lookup, (self._graph.loss, *self._graph.guards)))

    def _run_trial(self, value: Tensor) -> TrialValues:
        parameter, trial = self._parameter, TrialValues(self._values)
        if self._sliced_node_count:
            region = create_element_index(self._position, parameter.shape)
            value = value.to(self._values[parameter]).reshape((1,) * len(region))
            trial.set_value(parameter, SliceUpdate(region, value))
            for node in self._plan.get_dependent_nodes(parameter)[: self._sliced_node_count]:
                trial.recompute_node(node)
        else:
            current = self._values[parameter]
            trial.set_value(parameter, torch.where(self._get_mask(), value.to(current), current))
        trial.changed.update(
            self._plan.replay_nodes(parameter, self._sliced_node_count, trial.get_full_value)
        )
        return trial

    def _get_mask(self) -> Tensor:
        """True at the visited weight."""
        if self._mask is None:
            self._mask = torch.zeros_like(self._values[self._parameter], dtype=torch.bool)
            self._mask[self._position].fill_(True)
        return self._mask

    def _compute_outputs(self, value: Tensor) -> Tensor:
        return self._pack_outputs(self._run_trial(value).get_full_value)

    def _prepend_current_value(self, values: Tensor) -> Tensor:
        current = self._values[self._parameter][self._position]
        return torch.cat([current.to(values)[None], values])

    def _commit_trial(self, trial: TrialValues) -> None:
        trial.commit_values()
        self._current_outputs = None

    def _begin_visit(self, index: int) -> None:
        owner, self._position = self._weights.locate_weight(index)
        self._last_trial = self._mask = None
        if self._is_first_visit or self._graph.parameters[owner] is not self._parameter:
            # Rounded as this parameter's trials will round it, a change of nothing gains nothing.
            self._parameter, self._is_first_visit = self._graph.parameters[owner], False
            nodes = self._plan.get_dependent_nodes(self._parameter)
            # A recurrent weight would be updated and then expanded again at every time step.
            is_recurrent = sum(self._parameter in node.inputs for node in nodes) > _MAX_USE_COUNT
            self._sliced_node_count = (
                len(nodes) if self._use_slice_updates and not is_recurrent else 0
            )
            trial = self._run_trial(self._values[self._parameter][self._position].clone())
            self._sliced_node_count = trial.sliced_node_count
            self._commit_trial(trial)
            sizes = [tensor.nbytes for tensor in iterate_tensors(trial.changed.values())]
            self._has_small_results = sum(sizes) < _SMALL_RESULT_BYTES * len(sizes)

    def _compute_batch_outputs(self, values: Tensor) -> Tensor:
        chunk_size = self._plan.max_chunk_size if self._plan.max_chunk_size < len(values) else None
        return torch.vmap(self._compute_outputs, chunk_size=chunk_size)(values)

    def _compute_loss_change(self, value: Tensor) -> float | None:
        try:
            trial = self._run_trial(value)
            loss, *guard_failed = self._pack_outputs(trial.get_full_value).tolist()
        except REPLAY_ERRORS:  # the closure raises too, or handles it
            return None
        self._last_trial = value, trial
        if self._current_outputs is None:
            self._current_outputs = self._pack_outputs(self._values.__getitem__).tolist()
        current_loss, *current_guard_failed = self._current_outputs
        return None if any(guard_failed + current_guard_failed) else loss - current_loss

    def _evaluate_values(self, values: Tensor) -> Evaluation:
        if self._can_vmap:
            try:
                return unpack_outputs(self._compute_batch_outputs(values))
            except REPLAY_ERRORS:
                self._can_vmap = False
        return evaluate_in_loop(lambda index: self._compute_outputs(values[index]), len(values))

    @contextlib.contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        """The closure may accept weights that the graph rejects. It then evaluates the rest."""
        try:
            yield
        except REPLAY_ERRORS:
            self._values = {}

    def compute_loss_changes(
        self, index: int, values: list[Tensor], needs_all: bool
    ) -> Iterator[float | None]:
        if self._values:
            with self._discard_on_error():
                self._begin_visit(index)
        if not self._values:
            yield from [None] * len(values)
            return
        should_batch = self._has_small_results and self._can_vmap
        single_count = 0 if needs_all else _LIKELY_TRIAL_COUNT if should_batch else len(values)
        yield from map(self._compute_loss_change, values[:single_count])
        if values[single_count:]:
            # With the current value, so that both losses of a difference are rounded alike.
            batch = self._prepend_current_value(torch.stack(values[single_count:]))
            yield from self._evaluate_values(batch).compute_changes()

    def accept_trial(self, value: Tensor) -> None:
        if self._values:
            with self._discard_on_error():
                last = self._last_trial
                self._commit_trial(last[1] if last and last[0] is value else self._run_trial(value))

    def search_on_device(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult | None:
        """Evaluates each visit's trials together, and selects one without a transfer to the host.

        Returns None if a guard or `vmap` failed: then the host has to select.
        """
        if not self._values:
            return None
        outputs, choices = [], []
        try:
            for index, values, costs in zip(trials.indices.tolist(), *trials[1:3], strict=True):
                self._begin_visit(index)
                options = self._prepend_current_value(values).roll(-1)
                outputs.append(self._compute_batch_outputs(options))
                choices.append(select_trial(outputs[-1], costs, trials.sign))
                self._commit_trial(self._run_trial(options.index_select(0, choices[-1])[0]))
        except REPLAY_ERRORS:
            return None
        return fetch_result(torch.stack(outputs), torch.cat(choices), context)
