"""Modes, and thread-local and process-wide state."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

#: Unlike `torch.inference_mode`, it enters and exits in C++, where no interrupt can occur.
inference_mode: Callable[[bool], Any] = torch._C._InferenceMode
#: A step may be taken inside an autocast block, which is meant for the closure alone.
disable_autocast: Callable[[], Any] = torch._C._DisableAutocast
disable_dynamo: Callable[[Any], Any] = torch._disable_dynamo
_functorch: Any = torch._C._functorch


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that changes thread-local state only.

    `TorchDispatchMode` also saves and restores module-level flags that `torch.compile` reads.
    Two threads that overlap leave those flags set.
    """

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a step runs eagerly already, and the guard would cost time per operation

    def track_buffer(self, buffers: dict[str, Any], name: str) -> None:
        """Called before this thread assigns `buffers[name]`, among a module's buffers."""


class FunctionMode(TorchFunctionMode):
    """A function mode that passes every argument on. A subclass implements `call_function`.

    Some of torch's Python functions omit an argument when they hand a call to a mode, such as
    the `weight` of `F.l1_loss`. It is read from the frame of the original call.
    """

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if code := getattr(function, "__code__", None):
            first_keyword = min(len(args), code.co_argcount)
            names = code.co_varnames[first_keyword : code.co_argcount + code.co_kwonlyargcount]
            omitted = [name for name in names if name not in kwargs]
            caller = sys._getframe(1).f_back if omitted else None  # of handle_torch_function
            if caller is not None and caller.f_code is code:
                kwargs = kwargs | {name: caller.f_locals[name] for name in omitted}
        return self.call_function(function, args, kwargs)

    def __exit__(self, *exception: object) -> None:
        # Not a pop: an interrupt can arrive while torch has taken this mode off the stack.
        _set_function_modes([m for m in _get_current_function_mode_stack() if m is not self])


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def find_calling_instance(cls: type, method_name: str) -> Any:
    """The innermost instance of `cls` whose method `method_name` runs in this thread, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method_name and isinstance(frame.f_locals.get("self"), cls):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def find_active_ddp_group() -> Any:
    """The process group of a `DistributedDataParallel` whose forward pass is running, or None."""
    module = DistributedDataParallel._active_ddp_module  # not set under the Python reducer
    module = module or find_calling_instance(DistributedDataParallel, "forward")
    return getattr(module, "process_group", None)


def resolve_process_group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


class ThreadState(NamedTuple):
    """The thread-local state that torch's context managers change from Python code."""

    function_modes: list[Any]
    dispatch_mode_count: int
    transform_count: int  # of vmap
    grad_enabled: bool
    autocast_depth: int
    autocast_settings: list[tuple[str, bool, torch.dtype]]  # device type, enabled, dtype

    @classmethod
    def capture(cls) -> Self:
        accelerator = torch.accelerator.current_accelerator()
        devices = ["cpu", accelerator.type] if accelerator else ["cpu"]
        return cls(
            _get_current_function_mode_stack(),
            torch._C._len_torch_dispatch_stack(),
            _functorch.get_dynamic_layer_stack_depth(),
            torch.is_grad_enabled(),
            _get_autocast_depth(),
            [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices],
        )

    def restore(self) -> None:
        """Idempotent, so it can be repeated after an interrupt."""
        _set_function_modes(self.function_modes)
        while torch._C._len_torch_dispatch_stack() > self.dispatch_mode_count:
            torch._C._pop_torch_dispatch_stack(None)
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(self.transform_count)
        torch.set_grad_enabled(self.grad_enabled)
        for _ in range(_get_autocast_depth() - self.autocast_depth):
            torch.autocast_decrement_nesting()
        for device, enabled, dtype in self.autocast_settings:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def _get_autocast_depth() -> int:
    # torch has no getter. An interrupt cannot split the two calls, since `map` makes both in C.
    counters = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return min(map(operator.call, counters))


class GlobalSetting(NamedTuple):
    """A process-wide setting, and the value that a step needs."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    required_value: Any


def _forward_buffer_assignment(module: nn.Module, name: str, value: object) -> None:
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, DispatchMode):
            mode.track_buffer(module._buffers, name)


def _set_buffer_hook_enabled(enabled: bool) -> None:
    hooks: dict[Any, Any] = nn.modules.module._global_buffer_registration_hooks
    if enabled:
        hooks["torch_dfo"] = _forward_buffer_assignment
    else:
        hooks.pop("torch_dfo", None)


def _get_precision_flags() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]


def get_float32_precision() -> tuple[str | None, bool | None, list[str]]:
    """torch's two older flags, each None if it contradicts the newer ones, and the newer ones."""
    older: list[Any] = [None, None]
    with contextlib.suppress(RuntimeError):
        older[0] = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        older[1] = torch._C._get_cudnn_allow_tf32()
    return older[0], older[1], [flag.fp32_precision for flag in _get_precision_flags()]


def set_float32_precision(precision: tuple[str | None, bool | None, list[str]]) -> None:
    matmul_precision, cudnn_allows_tf32, values = precision
    # An unreadable older flag returns to its default. Setting one overwrites the newer ones.
    torch.set_float32_matmul_precision(matmul_precision or "highest")
    torch._C._set_cudnn_allow_tf32(cudnn_allows_tf32 is not False)
    for flag, value in zip(_get_precision_flags(), values, strict=True):
        flag.fp32_precision = "none"  # so that it goes on inheriting, if it did
        if flag.fp32_precision != value:
            flag.fp32_precision = value


#: TF32 keeps 10 bits of a weight, which would round most perturbations away.
FULL_PRECISION = GlobalSetting(
    get_float32_precision, set_float32_precision, ("highest", False, ["ieee"] * 4)
)


@functools.cache
def get_global_settings() -> list[GlobalSetting]:
    from torch._dynamo import eval_frame  # slow to import

    attention = torch.backends.mha
    return [
        # The traced call runs eagerly and without attention's fused operator, so all calls must.
        GlobalSetting(
            lambda: eval_frame._stance,
            lambda stance: setattr(eval_frame, "_stance", stance),
            eval_frame.DynamoStance("force_eager"),
        ),
        GlobalSetting(attention.get_fastpath_enabled, attention.set_fastpath_enabled, False),
        # vmap writes to stderr when it loops over an operation. The flag has no getter.
        GlobalSetting(lambda: True, _functorch._set_vmap_fallback_warning_enabled, False),
        GlobalSetting(lambda: False, _set_buffer_hook_enabled, True),
        *([FULL_PRECISION] if torch.cuda.is_available() else []),
    ]
