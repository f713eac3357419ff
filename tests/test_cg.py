"""CG and its line search, against SciPy and known answers."""

import numpy as np
import pytest
import scipy.optimize
import torch
from descents import descending, rosenbrock, run

from torch_dfo import CG
from torch_dfo.algorithms.line_search import LinePoint, search_strong_wolfe


@pytest.mark.parametrize("size", [2, 10])
def test_reaches_scipys_minimum_in_no_more_iterations(size, device):
    start = np.resize([-1.2, 1.0], size)
    theirs = scipy.optimize.minimize(
        scipy.optimize.rosen, start, jac=scipy.optimize.rosen_der, method="CG"
    )
    w = torch.tensor(start, requires_grad=True)
    run(CG([w]), lambda: rosenbrock(w), theirs.nit)
    assert np.abs(scipy.optimize.rosen_der(w.detach().cpu().numpy())).max() < 1e-4
    np.testing.assert_allclose(w.detach().cpu(), theirs.x, atol=1e-4)


def test_solves_a_quadratic_in_about_as_many_steps_as_it_has_dimensions(device):
    curvatures = torch.logspace(0, 2, 6, dtype=torch.float64)
    w = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    # Steepest descent would need several hundred steps for this.
    assert run(CG([w]), lambda: (curvatures * (w - 3) ** 2).sum(), 18).loss < 1e-10


@descending
def test_follows_a_valley_whose_gains_are_lost_in_rounding(make):
    curvatures = torch.logspace(-2, 2, 6)
    w = torch.zeros(6, requires_grad=True)

    def closure():  # with as much rounding as a trained float32 net has
        rounding = 20 * torch.finfo().eps * torch.sin(1e6 * w.detach().sum())
        return 100 * (1 + rounding) + (curvatures * (w - 3) ** 2).sum()

    run(make([w]), closure, 200 if make is CG else 30)
    assert (curvatures * (w - 3) ** 2).sum() < 5e-4  # the rounding's whole range


@pytest.mark.parametrize("first_step", [1e-6, 1e-2, 1.0, 1e4])
@pytest.mark.parametrize(
    "line",
    [
        lambda t: (t - 3) ** 2,
        lambda t: -t / (t * t + 2),
        lambda t: (t + 0.004) ** 5 - 2 * (t + 0.004) ** 4,
        lambda t: -2 * t - (1 - t).log(),  # NaN beyond 1
    ],
)
def test_the_line_search_meets_the_strong_wolfe_conditions(line, first_step):
    def measured(step):
        t = torch.tensor(step, dtype=torch.float64, requires_grad=True)
        return LinePoint(step, line(t).item(), torch.autograd.grad(line(t), t)[0].item())

    def cost_at(step):
        trials.append(measured(step))
        return trials[-1].cost

    start, trials = measured(0.0), []
    end = search_strong_wolfe(cost_at, lambda: trials[-1].slope, start, first_step, 0.1, 1e-15)
    assert end == trials[-1]
    assert end.cost <= start.cost + 1e-4 * end.step * start.slope
    assert abs(end.slope) <= 0.1 * abs(start.slope)
