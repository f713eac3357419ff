"""Runs the examples, and the code in the README and the docs."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from problems import create_mlp

import torch_dfo

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# test_distributed.py starts the first with torchrun, and the second starts processes itself.
MULTIPROCESS_EXAMPLES = {"torchrun_ddp", "slow_simulator"}

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",  # Lightning's own use of torch
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
)


def extract_code_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [block for block in blocks if "--8<--" not in block]


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if extract_code_blocks(page)
]


@pytest.fixture(autouse=True)
def use_small_examples_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.setenv("EXAMPLE_SMALL", "1")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_example_imports_only_public_names(example):
    imports = [
        (node.module, alias.name)
        for node in ast.walk(ast.parse(example.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch_dfo")
        for alias in node.names
    ]
    assert imports
    trainer = "torch_dfo.integrations.transformers", "ZerothOrderTrainer"
    assert set(imports) <= {trainer, *(("torch_dfo", name) for name in torch_dfo.__all__)}


NUMBER = r"(\d[\d.]*(?:e-\d+)?)"
#: For each example, patterns of its output and a condition on the numbers that they capture.
EXPECTED_OUTPUTS = {
    "accelerate_loop": [(rf"epoch 9: loss {NUMBER} \(fused path\)", lambda loss: loss < 0.1)],
    "audit_minimum": [(rf"with the better weights: {NUMBER}", lambda loss: loss < 1e-6)],
    "deep_sigmoid": [
        (rf"gradient norm: {NUMBER} in the first layer", lambda norm: norm < 1e-12),
        # The short run only fits the class frequencies, which is below log(2) = 0.693.
        (rf"MRW  loss \(accuracy\): {NUMBER}", lambda loss: loss < 0.69),
    ],
    "f1_directly": [
        (
            rf"(?s)^ES on F1 +held-out F1 {NUMBER}.*?cross-entropy +held-out F1 {NUMBER}",
            lambda direct, baseline: direct > baseline + 0.1,
        )
    ],
    "generation_reward": [(rf"reward {NUMBER} -> {NUMBER}", lambda old, new: new > old + 0.1)],
    "lightning_module": [(rf"accuracy {NUMBER}% on the fused path", lambda percent: percent > 95)],
    "pretrained_head": [
        (rf"(?s)before: F1 {NUMBER},.*after: F1 {NUMBER},", lambda old, new: new > old + 0.5),
        (rf"candidates took {NUMBER} backbone passes", lambda pass_count: pass_count < 20),
    ],
    "prompt_classification": [
        (rf"held-out loss {NUMBER} -> {NUMBER}", lambda old, new: new < 0.8 * old)
    ],
    "sign_net": [
        (rf"MRW  error {NUMBER}% -> {NUMBER}%", lambda before, after: after < before / 2),
        (rf"MRW  error .* held out {NUMBER}%", lambda percent: percent < 25),
        (rf"AWDO error {NUMBER}% -> {NUMBER}%", lambda before, after: after < before),
    ],
    "skorch_classifier": [(rf"accuracy {NUMBER}% on the fused path", lambda percent: percent > 95)],
}


@pytest.mark.parametrize(
    "name", sorted({example.stem for example in EXAMPLES} - MULTIPROCESS_EXAMPLES)
)
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    stdout = capsys.readouterr().out
    for pattern, condition in EXPECTED_OUTPUTS[name]:
        assert (match := re.search(pattern, stdout)), stdout
        assert condition(*map(float, match.groups())), match[0]
    assert "closure path" not in stdout
    assert not re.search(r"\bnan\b", stdout)


def test_the_process_pool_example():
    command = [sys.executable, ROOT / "examples" / "slow_simulator.py"]
    stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    before, after = map(float, re.findall(r"(?:before|after): ([\d.]+)", stdout))
    assert after < before


@pytest.fixture
def single_rank_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def check_readme(namespace):
    net, x, y = (namespace[name] for name in ("net", "x", "y"))
    assert (net(x).argmax(1) != y).float().mean() < 0.1  # a constant prediction gives 0.49


def check_manual_training_step(namespace):
    """Calls the page's method on a mock of a LightningModule."""
    net, x = create_mlp((4, 8, 2)), torch.randn(32, 4)
    y, module = (x[:, 0] > 0).long(), Mock(net=net)
    module.optimizers.return_value = torch_dfo.MRW(net.parameters())
    initial_loss = F.cross_entropy(net(x), y)
    namespace["training_step"](module, (x, y), 0)
    module.log.assert_called_once_with("train_loss", initial_loss)
    assert F.cross_entropy(net(x), y) < initial_loss


def check_f1_function(namespace):
    scores, labels = torch.tensor([1.0, 1.0, -1.0, -1.0]), torch.tensor([1.0, 0.0, 1.0, 1.0])
    assert namespace["compute_f1"](scores, labels).item() == pytest.approx(0.4)


def check_groundwater_scenario(namespace):
    result, scenario = namespace["result"], namespace["scenario"]
    assert result.metrics.loc[("test", "model"), "nse"] > 0.9
    assert (scenario.table["simulated"] - result.table["simulated"]).mean() < 0


def check_minimize_result(namespace):
    assert namespace["result"].success
    assert namespace["result"].x.tolist() == pytest.approx([2e-4, 3000], rel=1e-3)


#: For code that does not train `model`. Each page needs an entry here, or must train it.
PAGE_CHECKS = {
    "README.md": check_readme,
    "groundwater.md": check_groundwater_scenario,
    "lightning.md": check_manual_training_step,
    "minimize.md": check_minimize_result,
    "no-gradient.md": check_f1_function,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, single_rank_group):
    """A page's blocks run in order. They may use the names in `namespace`."""
    model = create_mlp((4, 8, 1))
    x = torch.randn(64, 4)
    y = x[:, :1] - x[:, 1:2]
    namespace = {name: getattr(torch_dfo, name) for name in torch_dfo.__all__}
    namespace |= {"torch": torch, "F": F, "model": model, "x": x, "y": y, "loss_fn": F.mse_loss}
    namespace["loader"] = [*zip(x.split(32), y.split(32), strict=True)]
    before = F.mse_loss(model(x), y)
    code = "\n".join(extract_code_blocks(page))
    exec(compile(code, page.name, "exec"), namespace)
    assert "optimizer" not in namespace or namespace["optimizer"].report.evaluations > 0
    names = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    if "model" in names or page.name not in PAGE_CHECKS:
        assert F.mse_loss(model(x), y) < before
    if page.name in PAGE_CHECKS:
        PAGE_CHECKS[page.name](namespace)


def test_importing_loads_no_optional_module():
    script = "import sys, torch_dfo; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    optional_modules = {
        "numba",
        "cma",
        "pandas",
        "matplotlib",
        "torch._dynamo",
        "torch_dfo.studies",
    }
    assert not optional_modules & set(loaded.decode().split())
