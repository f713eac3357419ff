"""The warning categories of torch_dfo, for `warnings.filterwarnings`."""


class DFOWarning(UserWarning):
    """The base class of all torch_dfo warnings."""


class SlowPathWarning(DFOWarning):
    """Each step calls the closure once per candidate, although `evaluate` is "auto"."""


class StatefulClosureWarning(DFOWarning):
    """Two closure calls with equal weights and random state returned different losses."""


class NonFiniteLossWarning(DFOWarning):
    """The loss is NaN or infinite, and the step found no finite one."""


class ConstantLossWarning(DFOWarning):
    """No candidate has changed the loss so far."""


class NoGradientWarning(DFOWarning):
    """The loss has no gradient, so `Hybrid` skips its descent phase."""


class LearningRateWarning(DFOWarning):
    """`lr` has a value that is typical of a gradient optimizer."""


class BoundsWarning(DFOWarning):
    """Weights were outside `bounds`, and the step clamps them."""
