"""Derivative-free optimizers for PyTorch that take an ordinary closure."""

from . import warnings as warnings
from .audit import Audit, Verdict, audit
from .minimize import MinimizeResult, minimize
from .optim.awdo import AWDO
from .optim.cg import CG
from .optim.cmaes import CMAES
from .optim.es import ES
from .optim.hybrid import Hybrid
from .optim.mrw import MRW
from .optim.wdo import WDO

__version__ = "0.2.0"
__all__ = [
    "AWDO",
    "CG",
    "CMAES",
    "ES",
    "MRW",
    "WDO",
    "Audit",
    "Hybrid",
    "MinimizeResult",
    "Verdict",
    "audit",
    "minimize",
]
