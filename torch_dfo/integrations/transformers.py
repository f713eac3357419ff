"""The transformers `Trainer`, with forward passes only."""

from typing import Any

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..optim.base import BaseOptimizer
from ..optim.es import ES


class _AlreadySteppedOptimizer(AcceleratedOptimizer):
    """`Trainer` calls `step` without a closure, after `training_step` has taken the step."""

    _is_accelerate_prepared = True

    def step(self, closure: Any = None) -> None:
        pass


class ZerothOrderTrainer(Trainer):
    """A `transformers.Trainer` that minimizes `compute_loss` without gradients.

    It takes the arguments of `Trainer`. Unless ``optimizers`` or ``optimizer_cls_and_kwargs`` gives
    a torch_dfo optimizer, it builds ``ES(..., fine_tune=True)`` from ``weight_decay``, ``seed`` and
    ``learning_rate``, whose default of 5e-5 stands for 1.0.

    The model runs in eval mode. ``max_grad_norm`` and ``optim`` have no effect.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._micro_batches: list[dict[str, Any]] = []
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise ValueError(
                "ZerothOrderTrainer needs the whole model in each process, and supports neither "
                "DeepSpeed, FSDP nor DataParallel. Start one process per GPU with torchrun, or "
                "select one GPU with CUDA_VISIBLE_DEVICES"
            )

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            lr = self.args.learning_rate
            lr = 1.0 if lr == TrainingArguments.learning_rate else lr  # the default is AdamW's
            self.optimizer_cls_and_kwargs = (
                ES,
                {"lr": lr, "seed": self.args.seed, "fine_tune": True},
            )
            try:
                super().create_optimizer()
            finally:  # a hyperparameter search changes the arguments between runs
                self.optimizer_cls_and_kwargs = None
        optimizer: Any = super().create_optimizer()
        if isinstance(optimizer, _AlreadySteppedOptimizer):
            return optimizer
        if not isinstance(optimizer, BaseOptimizer):
            raise TypeError(
                "ZerothOrderTrainer needs a torch_dfo optimizer such as ES, not "
                f"{type(optimizer).__name__}. For gradients, use transformers.Trainer"
            )
        if self.args.world_size > 1 and optimizer.process_group is None:
            optimizer.process_group = dist.group.WORLD
        self.optimizer = _AlreadySteppedOptimizer(optimizer, device_placement=False)
        return self.optimizer

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        # Without DistributedDataParallel, whose gradient buckets are as large as the model.
        return self.accelerator.prepare_model(model, evaluation_mode=True) if training else model

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_batches = []  # a callback may have stopped the last step halfway
        return super().get_batch_samples(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        """Collects the micro-batches, and at the last one takes a step on all of them."""
        self._micro_batches.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._micro_batches = self._micro_batches, []
        divisor = 1 if self._is_loss_scaled(num_items_in_batch) else len(batches)

        def compute_batch_loss(batch: dict[str, Any]) -> Any:
            with self.compute_loss_context_manager():  # on a copy, from which it may pop labels
                return self.compute_loss(model, {**batch}, num_items_in_batch=num_items_in_batch)

        model.eval()  # dropout adds noise, and a trace would have to keep its masks
        assert isinstance(self.optimizer, _AlreadySteppedOptimizer)
        loss = self.optimizer.optimizer.step(
            lambda: sum(map(compute_batch_loss, batches)) / divisor
        )
        return torch.as_tensor(loss).detach().reshape(()).to(self.args.device, torch.float32)

    def _is_loss_scaled(self, num_items_in_batch: Any) -> bool:
        """Whether `compute_loss` divides by all micro-batches' items, by `Trainer`'s rule."""
        if (is_scaled := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return is_scaled
        receives_count = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        return receives_count or self.compute_loss_func is not None

    def _clip_grad_norm(self, model: nn.Module) -> None:
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        return None  # so that none is logged
