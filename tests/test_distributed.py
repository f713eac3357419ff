"""Two gloo processes on loopback. They start once, run every scenario, and save their results."""

import copy
import datetime
import os
import re
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from optimizer_table import (
    GRADIENT_CLASSES,
    OPTIMIZER_CLASSES,
    POPULATION_CLASSES,
    make_alternating_hybrid,
)
from problems import create_mlp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from torch_dfo import CG, ES, MRW, Hybrid, audit

STEP_COUNT = 5


# What the ranks' closures do, beyond having different data and different seeds.
CLOSURE_VARIANTS = [
    *("plain", "no backward", "guard", "guard on one rank", "one rank untraceable"),
    *("one rank mistraced", "nan on one rank", "batch norm", "dropout", "unequal shards"),
    *("closure path", "process group", "python reducer", "copied process group"),
]


def create_optimizer(optimizer_class, params, **options):
    if optimizer_class is CG:
        return CG(params, **{name: options[name] for name in options.keys() - {"seed", "evaluate"}})
    if optimizer_class in POPULATION_CLASSES:
        return optimizer_class(params, population=5, **options)
    factory = make_alternating_hybrid if optimizer_class is Hybrid else optimizer_class
    return factory(params, weights_per_step=6, **options)


def create_net(seed, *middle):
    return create_mlp((3, 3, 1), *middle, dtype=torch.float64, seed=seed)


def create_shard(rank, row_count=16):
    x = torch.randn(
        row_count, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(rank)
    )
    return x, x[:, :1].sin() + x[:, 1:2]


def train_net(net, optimizer, closure):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        returned = [optimizer.step(closure).item() for _ in range(STEP_COUNT)]
    return {
        "weights": parameters_to_vector(net.parameters()).detach(),
        "report": optimizer.report._asdict(),
        "returned": returned,
        "warnings": [str(warning.message) for warning in caught],
    }


def run_closure_variant(rank, optimizer_class, variant):
    middle = {"batch norm": [nn.BatchNorm1d(3)], "dropout": [nn.Dropout(0.2)]}.get(variant, [])
    net = create_net(rank, *middle)
    reducer = "python_reducer" if variant == "python reducer" else True
    with torch._dynamo.config.patch(optimize_ddp=reducer):
        model = net if "process group" in variant else DistributedDataParallel(net)
    x, y = create_shard(rank, 5 if variant == "unequal shards" and rank else 16)
    options = {
        "closure path": {"evaluate": "closure"},
        "process group": {"process_group": dist.group.WORLD},
        "copied process group": {"process_group": dist.group.WORLD},
    }.get(variant, {})
    optimizer = create_optimizer(optimizer_class, net.parameters(), **options)
    if variant == "copied process group":
        model, net, optimizer = copy.deepcopy((model, net, optimizer))
    initial_weight = net[0].weight.detach().clone()
    view = net[0].weight.detach().numpy() if variant == "one rank mistraced" else None

    def closure():
        prediction = model(x)
        loss = F.mse_loss(prediction, y)
        if variant == "guard" and not loss.isfinite():
            raise FloatingPointError
        if rank and variant == "guard on one rank" and (net[0].weight - initial_weight).sum() > 0:
            loss = loss * 1.01
        if rank and variant == "one rank untraceable":
            loss = loss + 0.01 * abs(prediction.detach().numpy()).mean()
        if rank and variant == "one rank mistraced":
            loss = loss + 0.01 * float((view**2).sum())
        if rank and variant == "nan on one rank":
            loss = loss + 0 * (0.3 - (net[0].weight - initial_weight).abs()).sqrt().sum()
        if variant != "no backward":  # it communicates, so a call by one rank alone would hang
            optimizer.zero_grad()
            loss.backward()
        return loss

    return train_net(net, optimizer, closure)


def run_on_equal_shards(rank, optimizer_class):
    """With no rank, one process on the joined data."""
    net = create_net(0)
    model = net if rank is None else DistributedDataParallel(net)
    x, y = (
        map(torch.cat, zip(create_shard(0), create_shard(1), strict=True))
        if rank is None
        else create_shard(rank)
    )
    optimizer = create_optimizer(optimizer_class, net.parameters(), seed=0)
    return train_net(net, optimizer, lambda: F.mse_loss(model(x), y))


def run_split_population(rank, optimizer_class, evaluate):
    """With no rank, one process that evaluates the whole population."""
    net, (x, y) = create_net(rank or 0), create_shard(0)
    options = {"seed": rank or 0, "evaluate": evaluate, "split_population": rank is not None}
    optimizer = create_optimizer(optimizer_class, net.parameters(), **options)
    closure = Mock(wraps=lambda: F.mse_loss(net(x), y))
    return train_net(net, optimizer, closure) | {"calls": closure.call_count}


def run_invalid_split(rank, misconfiguration):
    net = create_net(0)
    model = DistributedDataParallel(net) if misconfiguration == "wrapped" else net
    x, y = create_shard(rank if misconfiguration == "other data" else 0)
    with pytest.raises(ValueError) as caught:
        ES(net.parameters(), split_population=True).step(lambda: F.mse_loss(model(x), y))
    return str(caught.value)


def run_on_first_rank(rank, optimizer_class):
    net, (x, y) = create_net(0), create_shard(0)
    if rank == 0:
        return train_net(
            net, create_optimizer(optimizer_class, net.parameters()), lambda: F.mse_loss(net(x), y)
        )


def run_audit(rank):
    net, (x, y) = create_net(rank), create_shard(rank)
    model = DistributedDataParallel(net)
    result = audit(net.parameters(), lambda: F.mse_loss(model(x), y), descent_steps=2, walks=1)
    return str(result), parameters_to_vector(result.weights)


def run_without_cpu_backend(rank, optimizer_class):
    """`init_process_group()` on a GPU machine gives a backend for CUDA tensors only."""
    net, (x, y) = create_net(0).cuda(), (tensor.cuda() for tensor in create_shard(rank))
    group = dist.new_group(backend="cuda:gloo")  # NCCL would need a GPU for each rank
    optimizer = create_optimizer(optimizer_class, net.parameters(), seed=0, process_group=group)
    result = train_net(net, optimizer, lambda: F.mse_loss(net(x), y))
    return result | {"weights": result["weights"].cpu()}


def run_fully_sharded(rank, optimizer_class):
    from torch.distributed.fsdp import fully_shard

    net = fully_shard(create_net(0), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError) as caught:
        create_optimizer(optimizer_class, net.parameters())
    return str(caught.value)


def run_in_lightning(rank):
    import lightning as L  # slow, and only the ranks need it

    class Module(L.LightningModule):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return create_optimizer(MRW, self.parameters())

    module = Module()
    module.net = create_net(rank)
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes exist
    output_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **output_options
    )
    trainer.fit(module, DataLoader(TensorDataset(*create_shard(0)), batch_size=4))
    return parameters_to_vector(module.parameters()).detach(), trainer.optimizers[0].report.path


SCENARIOS = [
    *(
        (run_closure_variant, optimizer_class, variant)
        for optimizer_class in OPTIMIZER_CLASSES
        for variant in CLOSURE_VARIANTS
    ),
    *(
        (scenario, optimizer_class)
        for scenario in (run_on_equal_shards, run_on_first_rank)
        for optimizer_class in OPTIMIZER_CLASSES
    ),
    *(
        (run_split_population, optimizer_class, evaluate)
        for optimizer_class in POPULATION_CLASSES
        for evaluate in ("auto", "closure")
    ),
    *((run_invalid_split, misconfiguration) for misconfiguration in ("wrapped", "other data")),
    *(
        (run_without_cpu_backend, optimizer_class)
        for optimizer_class in OPTIMIZER_CLASSES
        if torch.cuda.is_available()
    ),
    *((run_fully_sharded, optimizer_class) for optimizer_class in OPTIMIZER_CLASSES),
    (run_audit,),
    (run_in_lightning,),
]


def run_scenarios(rank, directory):
    os.environ.update(get_loopback_environment())
    torch.set_num_threads(1)
    store = (directory / "store").as_uri()
    timeout = datetime.timedelta(seconds=60)  # turns a hang into a failure
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    for index, (scenario, *arguments) in enumerate(SCENARIOS):
        torch.save(scenario(rank, *arguments), directory / f"{index}-{rank}.pt")
        dist.barrier()
    dist.destroy_process_group()


def get_loopback_environment():
    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return os.environ | {"GLOO_SOCKET_IFNAME": name, "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    """Loads each rank's result for a scenario."""
    directory, failure = tmp_path_factory.mktemp("ranks"), "timed out"
    ranks = mp.spawn(run_scenarios, (directory,), nprocs=2, join=False)
    try:
        for _ in ranks.processes:  # join returns when any process exits
            ranks.join(timeout=600)
    except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
        failure = str(error)
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()

    def load_results(*scenario):
        files = [directory / f"{SCENARIOS.index(scenario)}-{rank}.pt" for rank in range(2)]
        if not all(file.exists() for file in files):
            pytest.fail(f"the ranks did not finish this scenario: {failure}", pytrace=False)
        return [torch.load(file) for file in files]

    return load_results


@pytest.mark.parametrize("variant", CLOSURE_VARIANTS)
@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_ranks_stay_identical(rank_results, optimizer_class, variant):
    first, second = rank_results(run_closure_variant, optimizer_class, variant)
    assert torch.equal(first["weights"], second["weights"])
    assert first["returned"] != second["returned"]  # the ranks have different data
    assert first["returned"][0] != first["returned"][-1]  # the weights changed
    for field in ("loss", "evaluations"):
        assert first["report"][field] == second["report"][field]
    # Fast paths may differ between ranks, as their graphs do, since they make no calls.
    assert (first["report"]["path"] == "closure") == (second["report"]["path"] == "closure")
    if optimizer_class in GRADIENT_CLASSES:
        return
    if variant in ("one rank untraceable", "one rank mistraced"):
        assert first["report"]["path"] == "closure"
        assert len(first["warnings"]) == len(second["warnings"]) == 1
    else:
        assert (first["report"]["path"] == "closure") == (variant == "closure path")
        assert first["warnings"] == second["warnings"] == []


def assert_same_run(result, expected):
    torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-10)
    assert result["report"]["loss"] == pytest.approx(expected["report"]["loss"], rel=1e-10)
    assert result["report"]["evaluations"] == expected["report"]["evaluations"]


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_equal_shards_give_one_process_on_the_joined_data(rank_results, optimizer_class):
    expected = run_on_equal_shards(None, optimizer_class)
    for result in rank_results(run_on_equal_shards, optimizer_class):
        assert_same_run(result, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_cuda_parameters_in_a_group_without_a_cpu_backend(rank_results, optimizer_class):
    expected = run_on_equal_shards(None, optimizer_class)
    for result in rank_results(run_without_cpu_backend, optimizer_class):
        assert_same_run(result, expected)


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_fully_sharded_parameters_are_rejected(rank_results, optimizer_class):
    for message in rank_results(run_fully_sharded, optimizer_class):
        assert re.search("FSDP.*Use DistributedDataParallel", message)


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_an_optimizer_on_one_rank_does_not_communicate(rank_results, optimizer_class):
    assert_same_run(
        rank_results(run_on_first_rank, optimizer_class)[0], run_on_first_rank(0, optimizer_class)
    )


@pytest.mark.parametrize("evaluate", ["auto", "closure"])
@pytest.mark.parametrize("optimizer_class", POPULATION_CLASSES)
def test_a_split_population_gives_the_run_of_one_process(rank_results, optimizer_class, evaluate):
    expected, results = (
        run_split_population(None, optimizer_class, evaluate),
        rank_results(run_split_population, optimizer_class, evaluate),
    )
    for result in results:
        assert_same_run(result, expected)
    if evaluate == "closure":
        saved_call_count = sum(expected["calls"] - result["calls"] for result in results)
        assert (
            saved_call_count == expected["report"]["evaluations"]
        )  # each candidate was evaluated once


@pytest.mark.parametrize(
    ("misconfiguration", "remedy"),
    [("wrapped", "use the bare model"), ("other data", "the same data")],
)
def test_a_split_that_cannot_work_is_rejected_on_every_rank(rank_results, misconfiguration, remedy):
    assert all(remedy in message for message in rank_results(run_invalid_split, misconfiguration))


def test_a_split_needs_a_process_group():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="split_population"):
        ES([w], split_population=True).step(w.sum)


def test_ranks_agree_on_an_audit(rank_results):
    (first_text, first_weights), (second_text, second_weights) = rank_results(run_audit)
    assert first_text == second_text
    assert torch.equal(first_weights, second_weights)


def test_lightnings_ranks_stay_identical(rank_results):
    (first, path), (second, _) = rank_results(run_in_lightning)
    assert torch.equal(first, second)
    assert not torch.equal(first, parameters_to_vector(create_net(0).parameters()))
    assert path != "closure"


def test_the_torchrun_example(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "torchrun_ddp.py"
    launch = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "--nproc-per-node=2", example],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=tmp_path,
        env=get_loopback_environment(),
    )
    assert process.returncode == 0, process.stderr
    first, second = re.findall(r"rank \d: loss ([\d.]+), sum of weights (\S+)", process.stdout)
    assert first == second
    assert float(first[0]) < 0.4  # chance is 0.69
    assert not [*tmp_path.iterdir()]
