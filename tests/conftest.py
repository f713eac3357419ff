import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores already

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs a test on the CPU, and on CUDA where there is one, as torch's default device."""
    if request.param == "cpu":  # a default device slows every torch call
        yield torch.device("cpu")
    else:
        with torch.device(request.param):
            yield torch.device(request.param)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
