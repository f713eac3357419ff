"""The interface between the runtime and a backend: plan once, bind at every step."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..core.candidates import Candidates, CoordinateResult, CoordinateTrials, Evaluation
from ..core.deferred import Deferred, get_value
from ..core.distributed import Communicator
from ..core.parameters import ParameterVector
from ..tracing.graph import Graph
from ..tracing.trace import Trace
from .closure.backend import ClosureBackend


class Unsupported(NamedTuple):
    reason: str
    is_reported: bool = False  # whether `report.reason` gives it even if another backend applies


class PlanError(Exception):
    """A provisional plan has no valid result for this step, and has changed nothing."""


@dataclass
class ProvisionalState:
    """Kept with a plan for a GPU, whose kernels depend on the device and its driver."""

    is_verified: bool = False
    failure: str = ""  # why the plan is not used any more


class PlanRequest(NamedTuple):
    """All that a plan may depend on, besides the graph's key."""

    query_type: type  # DenseCandidates, RankOneCandidates or CoordinateTrials
    candidate_count: int  # 0 for CoordinateTrials
    memory_budget: int  # in bytes
    thread_count: int
    rank_count: int
    compile: bool  # whether `evaluate` is "compile"


class SearchContext(NamedTuple):
    """Where a coordinate search starts, and what it may fall back on."""

    start: Tensor
    start_loss: float | Deferred[float]  # averaged over the ranks
    closure: ClosureBackend
    communicator: Communicator

    @property
    def loss(self) -> float:
        """At `start`. On CUDA, read it after the search's own transfer."""
        return get_value(self.start_loss)


class BoundPlan:
    """A plan with one step's inputs. A subclass implements the method for its request's type."""

    path: str  # for `report.path`
    reason = ""  # why it fell back to a slower method, if it did
    #: Set if the plan may raise `PlanError`, and its first result must be verified.
    provisional_state: ProvisionalState | None = None

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        """Also takes other types and counts of candidates than the request's."""
        raise NotImplementedError

    def search_coordinates(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult:
        raise NotImplementedError


class Plan(Protocol):
    """Cached between steps. It holds no batch, no parameter and no large buffer."""

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> BoundPlan | Unsupported:
        """Makes every check that depends on values."""


class Backend(Protocol):
    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> Plan | Unsupported:
        """May use the shapes, dtypes and devices of `weights`, which the key covers."""
