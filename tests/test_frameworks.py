"""Lightning, skorch and accelerate, with the real packages."""

import pickle

import lightning as L
import pytest
import skorch
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from optimizer_table import DERIVATIVE_FREE_CLASSES, GRADIENT_CLASSES, OPTIMIZER_CLASSES
from problems import create_mlp
from skorch.hf import AccelerateMixin
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from torch_dfo import AWDO, CG, ES, MRW, Hybrid
from torch_dfo.warnings import LearningRateWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",  # Lightning's own use of torch
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
)


parametrize_optimizers = pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
parametrize_families = pytest.mark.parametrize("optimizer_class", [MRW, AWDO, Hybrid])

X = torch.randn(96, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 1] > 0).long()


def create_net():
    return create_mlp((3, 4, 2), seed=0)


def create_loader():
    return DataLoader(TensorDataset(X, Y), batch_size=48)


def create_optimizer(optimizer_class, params):
    return optimizer_class(params) if optimizer_class is CG else optimizer_class(params, seed=0)


def run_plain_loop(optimizer_class, epoch_count, batch_slice=slice(None)):
    net = create_net()
    optimizer = create_optimizer(optimizer_class, net.parameters())
    for x, y in [*create_loader()][batch_slice] * epoch_count:
        optimizer.step(lambda x=x, y=y: F.cross_entropy(net(x), y))
    return net


def assert_same_weights(first, second):
    assert torch.equal(*(parameters_to_vector(net.parameters()) for net in (first, second)))


def assert_learned_on_a_fast_path(net, optimizer):
    assert F.cross_entropy(net(X), Y) < F.cross_entropy(create_net()(X), Y)
    if type(optimizer) in DERIVATIVE_FREE_CLASSES:
        assert optimizer.report.path != "closure", optimizer.report.reason


class AutomaticModule(L.LightningModule):
    def __init__(self, optimizer_class):
        super().__init__()
        self.net, self.optimizer_class = create_net(), optimizer_class

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return create_optimizer(self.optimizer_class, self.parameters())


class ManualModule(AutomaticModule):
    def __init__(self, optimizer_class):
        super().__init__(optimizer_class)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.optimizers().step(lambda: F.cross_entropy(self.net(batch[0]), batch[1]))
        self.log("loss", loss)


def fit_module(module, epoch_count=3, checkpoint=None, **options):
    output_options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = output_options | {"enable_checkpointing": False, "accelerator": "cpu"} | options
    trainer = L.Trainer(max_epochs=epoch_count, **options)
    trainer.fit(module, create_loader(), ckpt_path=checkpoint)
    return trainer


@parametrize_optimizers
@pytest.mark.parametrize("module_class", [AutomaticModule, ManualModule])
def test_lightning_gives_the_plain_loops_weights(optimizer_class, module_class):
    module = module_class(optimizer_class)
    assert_learned_on_a_fast_path(module.net, fit_module(module).optimizers[0])
    assert_same_weights(module.net, run_plain_loop(optimizer_class, 3))


def test_lightning_fine_tunes_without_a_backward_pass():
    module = AutomaticModule(ES)
    module.configure_optimizers = lambda: ES(module.parameters(), fine_tune=True, seed=0)
    report = fit_module(module).optimizers[0].report
    assert F.cross_entropy(module.net(X), Y) < F.cross_entropy(create_net()(X), Y)
    assert report.path == "folded" and all(param.grad is None for param in module.parameters())


@parametrize_families
@pytest.mark.parametrize("module_class", [AutomaticModule, ManualModule])
def test_lightning_in_bf16_mixed(optimizer_class, module_class):
    module = module_class(optimizer_class)
    trainer = fit_module(module, precision="bf16-mixed")
    assert_learned_on_a_fast_path(module.net, trainer.optimizers[0])


@pytest.mark.parametrize("optimizer_class", [MRW, AWDO])
def test_lightning_logging_stays_fast_and_the_report_logs_one_loss_a_step(optimizer_class):
    class LoggingModule(AutomaticModule):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            accuracy = (logits.argmax(1) == batch[1]).float().mean()
            self.log_dict({"loss": loss, "accuracy": accuracy}, on_epoch=True, prog_bar=True)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("reported", self.optimizers().report.loss, on_step=False, on_epoch=True)
            losses.append(F.cross_entropy(self.net(batch[0]), batch[1]).item())

    module, losses = LoggingModule(optimizer_class), []
    trainer = fit_module(module)
    assert_learned_on_a_fast_path(module.net, trainer.optimizers[0])
    assert_same_weights(module.net, run_plain_loop(optimizer_class, 3))
    assert trainer.callback_metrics["reported"] == pytest.approx(sum(losses[-2:]) / 2, rel=1e-4)


@parametrize_families
def test_lightning_resumes_from_a_checkpoint_bit_for_bit(optimizer_class, tmp_path):
    fit_module(AutomaticModule(optimizer_class), 2).save_checkpoint(tmp_path / "run.ckpt")
    torch.load(tmp_path / "run.ckpt", weights_only=True)
    resumed = AutomaticModule(optimizer_class)
    fit_module(resumed, 3, tmp_path / "run.ckpt")
    assert_same_weights(resumed.net, run_plain_loop(optimizer_class, 3))


@parametrize_families
def test_lightning_gradient_accumulation_is_rejected(optimizer_class):
    module = AutomaticModule(optimizer_class)
    with pytest.raises(ValueError, match="Set accumulate_grad_batches=1, and use a batch 2 times"):
        fit_module(module, accumulate_grad_batches=2)
    assert_same_weights(module.net, create_net())


@parametrize_families
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_lightning_skips_a_batch_whose_training_step_returns_none(optimizer_class):
    class SkippingModule(AutomaticModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    module = SkippingModule(optimizer_class)
    fit_module(module)
    assert_same_weights(module.net, run_plain_loop(optimizer_class, 3, batch_slice=slice(1, None)))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_lightning_rejects_a_candidate_whose_training_step_returns_none():
    class WeightLimitModule(AutomaticModule):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if self.net[0].weight.abs().max() < 0.6 else None

    module = WeightLimitModule(MRW)
    fit_module(module, 1)
    assert module.net[0].weight.abs().max() < 0.6
    assert F.cross_entropy(module.net(X), Y) < F.cross_entropy(create_net()(X), Y)


def test_lightning_loss_without_a_gradient_reports_the_remedy():
    class ErrorRateModule(AutomaticModule):
        def training_step(self, batch, batch_idx):
            return (self.net(batch[0]).argmax(1) != batch[1]).float().mean()

    with pytest.raises(ValueError, match="automatic_optimization = False"):
        fit_module(ErrorRateModule(MRW))


@pytest.mark.parametrize("optimizer_class", GRADIENT_CLASSES)
def test_fabric_mixed_precision_reports_a_working_remedy(optimizer_class):
    fabric, net = L.Fabric(accelerator="cpu", precision="bf16-mixed"), create_net()
    model, optimizer = fabric.setup(net, create_optimizer(optimizer_class, net.parameters()))
    with pytest.raises(ValueError, match=r"Call fabric\.backward\(loss\) in the closure"):
        optimizer.step(lambda: F.cross_entropy(model(X), Y))
    assert_same_weights(net, create_net())

    def closure():
        fabric.backward(loss := F.cross_entropy(model(X), Y))
        return loss

    assert optimizer.step(closure) > F.cross_entropy(model(X), Y)


def test_lightning_manual_step_without_a_closure_reports_the_remedy():
    class NoClosureModule(ManualModule):
        def training_step(self, batch, batch_idx):
            self.optimizers().step()

    with pytest.raises(TypeError, match=r"call optimizer\.step\(closure\)"):
        fit_module(NoClosureModule(MRW))


def test_lightning_gradient_scaling_reports_the_remedy():
    # On a CPU, Lightning would replace "16-mixed" by bfloat16, so build what it builds on a GPU.
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(TypeError, match="use bf16-mixed"):
        fit_module(AutomaticModule(MRW), plugins=[plugin])


def create_skorch_net(optimizer_class, base=skorch.NeuralNetClassifier, **options):
    seed = {} if optimizer_class is CG else {"optimizer__seed": 0}
    defaults = {"lr": 1.0, "batch_size": 48, "max_epochs": 3, "train_split": None, "verbose": 0}
    return base(
        create_net(),
        criterion=nn.CrossEntropyLoss,
        optimizer=optimizer_class,
        **defaults | seed | options,
    )


@parametrize_optimizers
def test_skorch_gives_the_plain_loops_weights(optimizer_class):
    net = create_skorch_net(optimizer_class).fit(X, Y)
    assert_learned_on_a_fast_path(net.module_, net.optimizer_)
    assert_same_weights(net.module_, run_plain_loop(optimizer_class, 3))
    first = F.cross_entropy(create_net()(X[:48]), Y[:48]).item()
    assert net.history[0, "batches", 0, "train_loss"] == first


@parametrize_families
def test_skorch_resumes_after_pickling(optimizer_class):
    # With any optimizer, torch 2.16 rejects skorch's pickled tensors under weights_only=True.
    net = create_skorch_net(
        optimizer_class, max_epochs=1, torch_load_kwargs={"weights_only": False}
    )
    net = pickle.loads(pickle.dumps(net.fit(X, Y)))
    net.partial_fit(X, Y, epochs=2)
    assert_same_weights(net.module_, run_plain_loop(optimizer_class, 3))


def test_skorch_resumes_from_saved_params(tmp_path):
    files = {"f_params": tmp_path / "model.pt", "f_optimizer": tmp_path / "optimizer.pt"}
    create_skorch_net(AWDO, max_epochs=1).fit(X, Y).save_params(**files)
    net = create_skorch_net(AWDO).initialize()
    net.load_params(**files)
    assert_same_weights(net.partial_fit(X, Y, epochs=2).module_, run_plain_loop(AWDO, 3))


def test_skorchs_default_lr_issues_a_warning():
    with pytest.warns(LearningRateWarning, match="left over from a gradient optimizer") as caught:
        skorch.NeuralNetClassifier(create_net(), optimizer=MRW).initialize()
    assert caught[0].filename == __file__


@pytest.fixture
def create_accelerator():
    def reset_state():  # accelerate keeps its settings for the whole process
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset_state()
    yield lambda **options: Accelerator(cpu=True, **options)
    reset_state()


def test_skorchs_accelerate_mixin_reports_the_remedy(create_accelerator):
    class Accelerated(AccelerateMixin, skorch.NeuralNetClassifier):
        pass

    with pytest.raises(TypeError, match="AccelerateMixin"):
        create_skorch_net(MRW, Accelerated, accelerator=create_accelerator()).fit(X, Y)


def prepare_accelerated_run(accelerator, optimizer_class):
    net = create_net()
    inner = create_optimizer(optimizer_class, net.parameters())
    model, optimizer, loader = accelerator.prepare(net, inner, create_loader())

    def train_epochs(epoch_count):
        for _ in range(epoch_count):
            for x, y in loader:
                with accelerator.accumulate(model):
                    optimizer.step(lambda x=x, y=y: F.cross_entropy(model(x), y))

    return net, inner, train_epochs


@parametrize_optimizers
def test_accelerate_gives_the_plain_loops_weights(optimizer_class, create_accelerator):
    net, optimizer, train_epochs = prepare_accelerated_run(create_accelerator(), optimizer_class)
    train_epochs(3)
    assert_learned_on_a_fast_path(net, optimizer)
    assert_same_weights(net, run_plain_loop(optimizer_class, 3))


@parametrize_families
def test_accelerate_in_bf16(optimizer_class, create_accelerator):
    net, optimizer, train_epochs = prepare_accelerated_run(
        create_accelerator(mixed_precision="bf16"), optimizer_class
    )
    train_epochs(3)
    assert_learned_on_a_fast_path(net, optimizer)


@parametrize_families
def test_accelerate_resumes_bit_for_bit(optimizer_class, create_accelerator, tmp_path):
    first, second = create_accelerator(), create_accelerator()
    prepare_accelerated_run(first, optimizer_class)[2](2)
    first.save_state(tmp_path)
    net, _, train_epochs = prepare_accelerated_run(second, optimizer_class)
    second.load_state(tmp_path)
    train_epochs(1)
    assert_same_weights(net, run_plain_loop(optimizer_class, 3))


@parametrize_families
def test_accelerate_gradient_accumulation_is_rejected(optimizer_class, create_accelerator):
    net, _, train_epochs = prepare_accelerated_run(
        create_accelerator(gradient_accumulation_steps=2), optimizer_class
    )
    with pytest.raises(ValueError, match="Set gradient_accumulation_steps=1"):
        train_epochs(1)
    assert_same_weights(net, create_net())
    assert not torch.equal(
        run_plain_loop(optimizer_class, 1)[0].weight, net[0].weight
    )  # an unwrapped one steps


def test_accelerate_step_without_a_closure_reports_the_remedy(create_accelerator):
    optimizer = create_accelerator().prepare(MRW(create_net().parameters()))
    with pytest.raises(TypeError, match=r"optimizer\.step\(lambda"):
        optimizer.step()
