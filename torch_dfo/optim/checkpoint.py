"""The layout of a state dict.

Format 2 is shaped for `torch.distributed.checkpoint`. That requires a state entry for every
trainable parameter and no other, and loads only those nested keys that a new optimizer has too.
So the whole state is one tuple, which it treats as a single value, in one parameter's entry.
"""

from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import StateDict

from ..core.schema import convert_to_plain_data
from .migration import migrate_from_format_1

FORMAT_VERSION = 2
STATE_KEY = "torch_dfo"
_HEADER_KEYS = ("version", "optimizer", "shapes")


def _get_shapes(params: list[Tensor]) -> list[list[int] | None]:
    return [None if is_lazy(param) else [*param.shape] for param in params]


def pack_state(
    state_dict: StateDict,
    optimizer_state: dict[str, Any],
    optimizer_name: str,
    params: list[Tensor],
) -> StateDict:
    """torch's `state_dict` with `optimizer_state`, as plain data, in the current format."""
    header = FORMAT_VERSION, optimizer_name, _get_shapes(params)
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    state: dict[int, Any] = {index: {} for index in indices}
    trainable = (index for index, p in zip(indices, params, strict=True) if p.requires_grad)
    packed = (optimizer_state | dict(zip(_HEADER_KEYS, header, strict=True)),)
    state.setdefault(next(trainable, 0), {})[STATE_KEY] = packed
    return convert_to_plain_data(state_dict | {"state": state})


def unpack_state(
    state_dict: StateDict, optimizer_name: str, params: list[Tensor]
) -> dict[str, Any]:
    """The optimizer's state in a state dict of any format, migrated to the current one."""
    state = state_dict.get("state", {})
    entries = (e[STATE_KEY][0] for e in state.values() if isinstance(e, dict) and STATE_KEY in e)
    optimizer_state = state.get(STATE_KEY) or next(
        entries, None
    )  # format 1 has it at the top level
    if not isinstance(optimizer_state, dict) or not isinstance(optimizer_state.get("version"), int):
        raise ValueError(f"this is not a checkpoint of {optimizer_name}, nor of torch_dfo")
    version = optimizer_state["version"]
    saved_name, saved_shapes = optimizer_state.get("optimizer"), optimizer_state.get("shapes")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this checkpoint has format version {version}, and this torch_dfo "
            f"reads up to {FORMAT_VERSION}; upgrade it"
        )
    if saved_name != optimizer_name:
        raise ValueError(f"this checkpoint is of {saved_name}, not {optimizer_name}")
    shapes = _get_shapes(params)
    pairs = zip(saved_shapes or (), shapes, strict=False)
    if len(saved_shapes or ()) != len(shapes) or any(
        saved is not None and [*saved] != shape for saved, shape in pairs
    ):
        raise ValueError(
            f"this checkpoint is of another model: its parameters have shapes "
            f"{saved_shapes}, and these have {shapes}"
        )
    optimizer_state = {
        name: value for name, value in optimizer_state.items() if name not in _HEADER_KEYS
    }
    return migrate_state(optimizer_state, version)


def migrate_state(optimizer_state: dict[str, Any], version: int) -> dict[str, Any]:
    try:
        return migrate_from_format_1(optimizer_state) if version == 1 else optimizer_state
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"Invalid checkpoint of format {version}: {error!r}") from error
