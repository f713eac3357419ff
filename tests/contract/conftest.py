import pytest
from backend_comparison import force_backend
from harness import CONFIGS, OptimizerHarness


@pytest.fixture(params=CONFIGS)
def harness(request, device):
    factory, path = request.param
    if path == "fused" and device.type != "cpu":
        pytest.skip("the fused kernels run on the CPU")
    with force_backend(path or "fused"):  # the default backends
        yield OptimizerHarness(factory, path)
