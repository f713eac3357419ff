import gzip
import itertools
import struct

import numpy as np
import pytest
import torch
from torchvision.datasets import MNIST

from torch_dfo.studies.mnist import data, net, noise
from torch_dfo.studies.mnist.study import METHODS


@pytest.fixture(scope="module")
def digits():
    return data.load_paper_digits()


@pytest.fixture
def use_digit_subset(digits, monkeypatch):
    subset = data.Examples(digits.images[::20].clone(), digits.labels[::20].clone())
    monkeypatch.setattr(data, "load_paper_digits", lambda: subset)


@pytest.fixture
def reference_net(reference_data):
    """The trained net of the course that the paper took its images from."""
    arrays = np.load(reference_data / "mnist" / "ex4weights.npz")
    hidden = torch.tensor(arrays["Theta1"])
    last = torch.tensor(arrays["Theta2"]).roll(1, 0)  # The course puts digit 0 last.
    model = net.build_net()
    for layer, theta in ((model[0], hidden), (model[2], last)):
        layer.load_state_dict({"bias": theta[:, 0], "weight": theta[:, 1:]})
    return model


@pytest.mark.parametrize(("penalty", "expected"), [(0, 0.287629), (1, 0.383770), (3, 0.576051)])
def test_rebuilt_images_give_the_published_costs(digits, reference_net, penalty, expected):
    cost = net.compute_cost(
        reference_net, digits.images, net.encode_one_hot(digits.labels), penalty
    )
    assert cost.item() == pytest.approx(expected, abs=1e-6)


def test_rebuilt_images_give_the_published_accuracies(digits, reference_net, reference_data):
    def read_idx(name, header):
        content = gzip.decompress((reference_data / "mnist" / name).read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    images = data.downsample_images(read_idx("t10k-images-idx3-ubyte.gz", 16).view(-1, 28, 28))
    assert net.compute_accuracy(reference_net, *digits) == 0.9752
    assert (
        net.compute_accuracy(reference_net, images, read_idx("t10k-labels-idx1-ubyte.gz", 8))
        == 0.9339
    )


def test_images_keep_their_orientation():
    top_right = torch.zeros(1, 28, 28)
    top_right[0, :7, 21:] = 255
    image = data.reshape_to_images(data.downsample_images(top_right))[0]
    assert image[1, 18] == pytest.approx(1, abs=0.01)
    assert image[18, 1] == 0


def test_the_held_out_digits_are_balanced_and_unseen(digits):
    train, test = data.split_test_set(digits)
    assert test.labels.bincount().tolist() == [100] * 10
    assert len(torch.cat([train.images, test.images]).unique(dim=0)) == 5000


def test_corrupt_labels_changes_exactly_the_requested_fraction(digits):
    corrupted = noise.corrupt_labels(digits.labels, 0.3, seed=0)
    assert (corrupted != digits.labels).sum() == 1500
    assert corrupted.unique().tolist() == list(range(10))


@pytest.mark.usefixtures("use_digit_subset")
def test_every_method_trains_from_the_same_start(run_study):
    invocation = run_study("mnist", "--optimizers", *map(str.upper, METHODS), "--iterations", 4)
    runs = invocation.results["runs"]
    assert list(runs) == list(METHODS)
    (start,) = {run["history"]["train_loss"][0] for run in runs.values()}
    for name, run in runs.items():
        assert run["train_loss"] < start
        assert run["iterations"] == 4 or run["stopped"] == "target"
        assert run["evaluations"] >= run["iterations"]
        assert run["seconds"] > 0
        model, (images, labels) = net.build_net(), data.load_paper_digits()
        model.load_state_dict(torch.load(invocation.output_directory / f"{name}.pt"))
        correct_count = (model(images).argmax(1) == labels).sum().item()
        assert run["train_accuracy"] == pytest.approx(correct_count / len(labels))
    plots = {path.stem for path in invocation.output_directory.glob("*.png")}
    assert plots == {"samples", "hidden-weights", "cost"}


@pytest.mark.usefixtures("use_digit_subset")
def test_noise_lowers_the_accuracy_of_a_trained_net(run_study):
    invocation = run_study("mnist", "--optimizers", "lbfgs", "--noise", "--wrong-labels", 0.6)
    clean = invocation.results["runs"]["lbfgs"]
    pixel_noise_accuracies = invocation.results["noise"]["pixels"]["test_accuracy"]["lbfgs"]
    label_noise_run = invocation.results["noise"]["labels"]["runs"]["lbfgs"]
    assert clean["stopped"] == "target"
    assert clean["train_accuracy"] >= 0.95
    assert pixel_noise_accuracies[-1] < pixel_noise_accuracies[0] == clean["test_accuracy"]
    assert label_noise_run["iterations"] == clean["iterations"]
    assert label_noise_run["test_accuracy"] < clean["test_accuracy"]
    assert (invocation.output_directory / "noise.png").exists()


@pytest.mark.usefixtures("use_digit_subset")
def test_sigint_before_the_first_step_still_writes_results(run_study, monkeypatch):
    calls, cost = itertools.count(), net.compute_cost

    def interrupt_second_call(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return cost(*arguments)

    monkeypatch.setattr("torch_dfo.studies.mnist.problem.compute_cost", interrupt_second_call)
    invocation = run_study("mnist", "--optimizers", "sgd", "lbfgs", exit_code=130)
    assert [run["stopped"] for run in invocation.results["runs"].values()] == ["interrupted"]
    assert (invocation.output_directory / "cost.png").exists()


def test_a_full_set_is_read_through_torchvision_and_tested(run_study, tmp_path):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 40), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2i", 2049, count)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())

    arguments = ["--dataset", "fashion-mnist", "--data-dir", tmp_path, "--optimizers", "lbfgs"]
    results = run_study("mnist", *arguments).results
    assert (results["train_images"], results["test_images"]) == (40, 20)
    assert results["runs"]["lbfgs"]["test_accuracy"] == 1


def test_a_failed_download_names_the_data_directory(run_study, tmp_path, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [])
    invocation = run_study("mnist", "--dataset", "mnist", "--data-dir", tmp_path, exit_code=2)
    assert str(tmp_path / "MNIST" / "raw") in invocation.output
