"""Other ways to evaluate a population, and whole steps of an evolution strategy around them."""

import copy
import itertools
import logging
from collections.abc import Callable

import torch
from measure import Run
from torch import Tensor
from torch.func import functional_call
from workloads import Workload

POPULATION = 25
Stacked = dict[str, Tensor]  # for each parameter, [POPULATION, *its shape]
Evaluate = Callable[[Stacked], Tensor]


def create_evaluation(workload: Workload, evaluate: Evaluate) -> Run:
    """Evaluates one ready population again and again."""
    stacked = {
        name: param.detach() + 0.01 * torch.randn(POPULATION, *param.shape, device=param.device)
        for name, param in workload.net.named_parameters()
    }
    return torch.no_grad()(lambda: evaluate(stacked))


def create_step(workload: Workload, evaluate: Evaluate, population: int = POPULATION) -> Run:
    """The cheapest usual step: mirrored Gaussian noise, centered ranks and no momentum."""
    named = dict(workload.net.named_parameters())
    mean = torch.nn.utils.parameters_to_vector(named.values()).detach()
    sizes, pair_count = [param.numel() for param in named.values()], population // 2

    @torch.no_grad()
    def run_step() -> None:
        noise = torch.empty(pair_count, len(mean), device=mean.device).normal_(std=0.01)
        vectors = torch.cat([mean + noise, mean - noise, mean[None][: population % 2]])
        parts = zip(named.items(), vectors.split(sizes, 1), strict=True)
        losses = evaluate({n: part.reshape(-1, *p.shape).contiguous() for (n, p), part in parts})
        ranks = losses[: 2 * pair_count].argsort().argsort().to(mean)
        mean.addmv_(noise.t(), ranks[:pair_count] - ranks[pair_count:], alpha=-1e-4)

    return run_step


def create_closure_loop(workload: Workload) -> Evaluate:
    workload = copy.deepcopy(workload)
    params = [*workload.net.parameters()]

    def evaluate(stacked: Stacked) -> Tensor:
        losses = []
        for candidate in zip(*stacked.values(), strict=True):
            torch._foreach_copy_(params, candidate)
            losses.append(
                workload.compute_loss().item() if params[0].is_cpu else workload.compute_loss()
            )
        return torch.tensor(losses) if params[0].is_cpu else torch.stack(losses)

    return evaluate


def create_vmap(
    workload: Workload, chunk_size: int | None = None, compiled: bool = False
) -> Evaluate:
    def compute_loss(params: Stacked) -> Tensor:
        return workload.criterion(functional_call(workload.net, params, workload.x), workload.y)

    evaluate = torch.vmap(compute_loss, chunk_size=chunk_size, randomness="same")
    if compiled:
        torch.compiler.reset()
        return torch.compile(evaluate, fullgraph=True)
    return evaluate


def create_evotorch_problem(workload: Workload) -> Evaluate:
    from evotorch.neuroevolution import NEProblem

    logging.getLogger("evotorch").setLevel(logging.WARNING)
    compute_loss = torch.no_grad()(lambda net: workload.criterion(net(workload.x), workload.y))
    problem = NEProblem("min", copy.deepcopy(workload.net), compute_loss, device=workload.x.device)
    batch = problem.generate_batch(POPULATION)

    def evaluate(stacked: Stacked) -> Tensor:
        batch.set_values(torch.cat([part.flatten(1) for part in stacked.values()], 1))
        problem.evaluate(batch)
        return torch.as_tensor(batch.evals)[:, 0].clone()

    return evaluate


def create_evox_problem(workload: Workload, population: int = POPULATION) -> Evaluate:
    from evox.problems.neuroevolution.supervised_learning import SupervisedLearningProblem

    class Criterion(torch.nn.Module):
        def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
            return workload.criterion(outputs, targets)[None]

    net, batches = copy.deepcopy(workload.net).requires_grad_(False), [(workload.x, workload.y)]
    device = workload.x.device
    return SupervisedLearningProblem(net, batches, Criterion(), -1, population, device).evaluate


def create_torchzero_step(workload: Workload) -> Run:
    import torchzero as tz

    workload = copy.deepcopy(workload)
    smoothing = tz.m.GaussianSmoothing(n_samples=POPULATION - 1)
    optimizer = tz.Optimizer(workload.net.parameters(), smoothing, tz.m.LR(1e-9))
    return lambda: optimizer.step(lambda backward=True: workload.compute_loss())


def create_bare_products(workload: Workload, first_layer: int = 0, count: int = POPULATION) -> Run:
    """A dense net's matrix products for `count` candidates, with nothing between them."""
    row_count, device, products = len(workload.x), workload.x.device, []
    for depth, (inputs, units) in [*enumerate(itertools.pairwise(workload.sizes))][first_layer:]:
        # The first layer's input is shared, so all candidates make one wide product.
        batch_shape, width = ((), count) if depth == 0 or count == 1 else ((count,), 1)
        shapes = (width * units, inputs), (inputs, row_count), (width * units, row_count)
        products.append([torch.randn(*batch_shape, *shape, device=device) for shape in shapes])
    return lambda: [torch.matmul(left, right, out=out) for left, right, out in products]


EVALUATORS: dict[str, Callable[[Workload], Evaluate]] = {
    "closure loop": create_closure_loop,
    "vmap": create_vmap,
    "vmap in fives": lambda workload: create_vmap(workload, chunk_size=5),
    "compiled vmap": lambda workload: create_vmap(workload, compiled=True),
    "EvoTorch": create_evotorch_problem,
    "EvoX": create_evox_problem,
}
PEERS = [*EVALUATORS, "torchzero"]
#: The third-party packages, whose import name is the name in lower case.
PACKAGED_PEERS = ["EvoTorch", "EvoX", "torchzero"]


def create_peer_runs(workload: Workload, name: str) -> dict[str, Run]:
    """The peer's whole step under `name` and, for plain torch, its evaluation alone."""
    if name == "torchzero":
        return {name: create_torchzero_step(workload)}
    evaluate = EVALUATORS[name](workload)
    runs = {name: create_step(workload, evaluate)}
    if name in ("closure loop", "vmap", "compiled vmap"):
        runs[f"{name}, evaluation"] = create_evaluation(workload, evaluate)
    return runs
