"""`ZerothOrderTrainer` on tiny models, in one process and in two on loopback."""

import os
import socket
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from torch.nn.utils import parameters_to_vector

from torch_dfo import AWDO, ES
from torch_dfo.integrations.transformers import ZerothOrderTrainer
from torch_dfo.warnings import LearningRateWarning


def create_model(kind="causal", seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=12, n_positions=8, n_embd=16, n_layer=1, n_head=2, initializer_range=0.2
    )
    config.bos_token_id = config.eos_token_id = config.pad_token_id = 0
    if kind == "classifier":
        model = transformers.GPT2ForSequenceClassification(config)
        model.accepts_loss_kwargs = False  # its loss is a micro-batch's mean
        return model
    model = transformers.GPT2LMHeadModel(config)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    return model


def create_dataset(kind):
    """Counting sequences, in which the number of labelled tokens varies."""
    rows = [torch.arange(start % 7 + 1, start % 7 + 6) for start in range(12)]
    if kind == "classifier":
        return [{"input_ids": ids, "labels": ids[0] % 2} for ids in rows]
    return [{"input_ids": ids, "labels": ids.where(ids > 4, -100)} for ids in rows]


def create_trainer(directory, kind="causal", model=None, trainer_options=None, **options):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1}
    defaults |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(directory), **defaults | options)
    datasets = dict.fromkeys(["train_dataset", "eval_dataset"], create_dataset(kind))
    model = model or create_model(kind)
    return ZerothOrderTrainer(model, arguments, **datasets, **trainer_options or {})


def run_training(trainer, **options):
    trainer.train(**options)
    return parameters_to_vector(trainer.model.parameters()).detach()


def get_logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(("kind", "bf16"), [("causal", False), ("lora", False), ("causal", True)])
def test_default_arguments_train_log_and_evaluate(tmp_path, kind, bf16):
    options = {"eval_strategy": "steps", "eval_steps": 16, "eval_on_start": True, "bf16": bf16}
    trainer = create_trainer(tmp_path, kind, max_steps=16, **options)
    frozen = {p: p.clone() for p in trainer.model.parameters() if not p.requires_grad}
    trainer.train()
    initial_loss, final_loss = get_logged(trainer, "eval_loss")
    assert final_loss < initial_loss - 0.01
    assert get_logged(trainer, "loss")[0] == pytest.approx(initial_loss, rel=0.3)
    assert get_logged(trainer, "learning_rate")[::4] == [1, 0.75, 0.5, 0.25]
    assert not get_logged(trainer, "grad_norm")
    assert trainer.optimizer.optimizer.report.reason == ""
    assert all(torch.equal(*pair) for pair in frozen.items())


@pytest.mark.parametrize("kind", ["causal", "classifier"])
def test_accumulation_equals_one_large_batch(tmp_path, kind):
    trainers = [
        create_trainer(
            tmp_path, kind, per_device_train_batch_size=size, gradient_accumulation_steps=8 // size
        )
        for size in (8, 4)  # an epoch's last step has 4 rows
    ]
    for trainer in trainers:  # equal perturbations need equal samples of the layers' inputs
        with patch("torch_dfo.backends.low_rank.input_sampling.InputSampler._record_inputs"):
            trainer.train()
    assert get_logged(trainers[0], "loss") == pytest.approx(get_logged(trainers[1], "loss"), 1e-4)
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


@pytest.mark.parametrize("kind", ["causal", "lora"])
def test_a_resumed_run_repeats_exactly(tmp_path, kind):
    options = {"save_strategy": "steps", "save_steps": 2, "warmup_steps": 1, "weight_decay": 0.01}
    expected = run_training(create_trainer(tmp_path, kind, **options))
    resumed = create_trainer(tmp_path, kind, **options)
    weights = run_training(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(weights, expected)


@pytest.mark.parametrize("optimizer_class", [ES, AWDO])
def test_a_given_optimizer_is_used(tmp_path, optimizer_class):
    model = create_model()
    optimizer = optimizer_class(model.parameters(), lr=0.5, population=5)
    trainer_options = {"optimizers": (optimizer, None)}
    trainer = create_trainer(tmp_path, model=model, trainer_options=trainer_options, max_steps=2)
    trainer.train()
    assert optimizer.report.evaluations == 10
    assert get_logged(trainer, "learning_rate") == [0.5, 0.25]


def test_a_gradient_optimizer_or_its_rate_is_reported(tmp_path):
    model = create_model()
    trainer_options = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    with pytest.raises(TypeError, match="not AdamW"):
        create_trainer(tmp_path, model=model, trainer_options=trainer_options).train()
    with pytest.warns(LearningRateWarning, match="lr=2e-05"):
        create_trainer(tmp_path, learning_rate=2e-5).create_optimizer()


def run_rank(rank, port, directory):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    options = {"ddp_backend": "gloo", "ddp_timeout": 120, "per_device_train_batch_size": 2}
    trainer = create_trainer(directory, model=create_model(seed=rank), **options)
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        weights = run_training(trainer)
    largest_size = max(call.args[0].numel() for call in all_reduce.call_args_list)
    is_wrapped = trainer.model_wrapped is not trainer.model
    results = weights, get_logged(trainer, "loss"), largest_size, is_wrapped
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_ranks_exchange_losses_and_follow_one_process_with_their_whole_batch(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    mp.set_forkserver_preload([ZerothOrderTrainer.__module__])  # one slow import, not two
    mp.start_processes(run_rank, (port, tmp_path), nprocs=2, start_method="forkserver")
    (weights, losses, largest_size, is_wrapped), other = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(2)
    )
    assert torch.equal(weights, other[0])
    assert largest_size == 2 * 16 and not is_wrapped  # whether and when each parameter was read
    single = create_trainer(tmp_path, max_steps=1)
    single.train()
    assert losses[0] == pytest.approx(get_logged(single, "loss")[0], rel=1e-4)
    assert not torch.equal(weights, parameters_to_vector(create_model().parameters()))
