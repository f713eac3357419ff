"""Training in a new process, whatever numba's settings and the state of its cache."""

import os
import subprocess
import sys

TRAINING_SCRIPT = """
import torch
from torch import nn
from torch_dfo import AWDO

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 3))
inputs, targets = torch.randn(300, 20), torch.randn(300, 3)
closure = lambda: nn.functional.mse_loss(model(inputs), targets)
optimizer = AWDO(model.parameters(), seed=0)
initial_loss = closure().item()
for _ in range(10):
    optimizer.step(closure)
assert closure().item() < initial_loss
assert abs(optimizer.report.loss - closure().item()) < 1e-4
print(optimizer.report.path)
"""
MOCK_HOST_FEATURES = """
import llvmlite.binding

features = llvmlite.binding.get_host_cpu_features()
features["avx512f"] = {has_avx512}
llvmlite.binding.get_host_cpu_features = lambda: features
"""
# The cache's index fits this limit, and compiled code does not.
LIMIT_FILE_SIZE = """
import resource

resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
"""


def train_in_subprocess(preamble="", **environment):
    """Returns `report.path`."""
    result = subprocess.run(
        [sys.executable, "-c", preamble + TRAINING_SCRIPT],
        env=os.environ | environment | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout.strip()


def test_shared_truncated_and_full_cache(tmp_path):
    """One test, since each of these cases needs the cache that the previous one leaves."""
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    for has_avx512 in (True, False):
        preamble = MOCK_HOST_FEATURES.format(has_avx512=has_avx512)
        assert train_in_subprocess(preamble, **environment) == "fused"
    (code_file,) = tmp_path.rglob("population_kernel*.nbc")
    code_file.write_bytes(b"")
    assert train_in_subprocess(LIMIT_FILE_SIZE, **environment) == "fused"
    assert code_file.stat().st_size == 0  # the write did fail


def test_disabled_jit(tmp_path):
    assert train_in_subprocess(NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path)) == "folded"
