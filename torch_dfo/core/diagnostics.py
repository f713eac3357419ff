"""Issues warnings, attributed to the user's line of code, and shortens errors for a report."""

import os
import sys
import warnings
from typing import Any

from .. import warnings as categories

# Packages whose frames can lie between the user's code and a warning.
_INTERMEDIATE_PACKAGES = (
    *("torch_dfo", "torch", "accelerate", "skorch"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
)
# Checkpoints store these keys.
_KEYS: dict[type[Warning], str] = {
    categories.SlowPathWarning: "slow",
    categories.StatefulClosureWarning: "stateful",
    categories.NonFiniteLossWarning: "not finite",
    categories.ConstantLossWarning: "ties",
    categories.NoGradientWarning: "no gradient",
    categories.BoundsWarning: "bounds",
}


def issue_warning(category: type[Warning], message: str) -> None:
    modules = (sys.modules.get(name) for name in _INTERMEDIATE_PACKAGES)
    prefixes = [path + os.sep for module in modules if module for path in module.__path__]
    # Python 3.12 ignores a prefix that equals the whole file name.
    prefixes.append(str(sys.modules["contextlib"].__file__).removesuffix(".py"))
    warnings.warn(f"torch_dfo: {message}", category, 2, skip_file_prefixes=tuple(prefixes))


def has_warned(verification_state: Any, category: type[Warning]) -> bool:
    return _KEYS[category] in verification_state["warned"]


def warn_once(verification_state: Any, category: type[Warning], message: str) -> None:
    """Issues a warning unless the state lists its category, and adds it there."""
    if not has_warned(verification_state, category):
        verification_state["warned"] = [*verification_state["warned"], _KEYS[category]]
        issue_warning(category, message)


def get_first_line(error: BaseException) -> str:
    """torch appends stack traces and debugging advice to many messages."""
    return str(error).partition("\n")[0]
