"""The optimizers under test. A new derivative-free one needs one entry here."""

import pytest

from torch_dfo import AWDO, CG, CMAES, ES, MRW, WDO, Hybrid

POPULATION_CLASSES = [WDO, AWDO, ES, CMAES]
DERIVATIVE_FREE_CLASSES = [MRW, *POPULATION_CLASSES]
GRADIENT_CLASSES = [CG, Hybrid]
OPTIMIZER_CLASSES = [*DERIVATIVE_FREE_CLASSES, *GRADIENT_CLASSES]
#: These never accept a higher loss on a fixed objective.
ELITIST_CLASSES = [MRW, WDO, AWDO, CMAES, *GRADIENT_CLASSES]


def make_alternating_hybrid(params, **options):
    """A Hybrid that walks at every other step, so that short runs go through both phases."""
    defaults = {"patience": 1, "tolerance": 10.0, "weights_per_step": 4}
    return Hybrid(params, **defaults | options)


def make_descending_hybrid(params, **options):
    return Hybrid(params, **{"searches_per_step": 2, "weights_per_step": 4} | options)


GRADIENT_FACTORIES = [CG, make_descending_hybrid, make_alternating_hybrid]

parametrize_descent = pytest.mark.parametrize("make_optimizer", [CG, make_descending_hybrid])
parametrize_gradient_methods = pytest.mark.parametrize("make_optimizer", GRADIENT_FACTORIES)
