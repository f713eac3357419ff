import numpy as np
import pandas as pd
import pytest
import torch

from torch_dfo.studies.aquifer import problem
from torch_dfo.studies.aquifer.model import HeadModel
from torch_dfo.studies.aquifer.samples import DailySeries, ExperimentConfig, build_samples
from torch_dfo.studies.aquifer.study import METHODS
from torch_dfo.studies.aquifer.synthetic import generate_series
from torch_dfo.studies.settings import StudyError

QUICK = ("--iterations", 3, "--hidden", 4)


def random_series(*names, days=60):
    values = np.random.default_rng(len(names)).random((days, len(names)))
    return pd.DataFrame(values, pd.date_range("2001-01-01", periods=days, name="date"), names)


@pytest.fixture
def files(tmp_path):
    def write(heads, inputs):
        heads.to_csv(tmp_path / "heads.csv")
        inputs.to_csv(tmp_path / "inputs.csv")
        return "--head", tmp_path / "heads.csv", "--inputs", tmp_path / "inputs.csv"

    return write


def test_lags_hold_the_days_that_their_names_say():
    heads, inputs = random_series("h"), random_series("rain", "heat")
    samples = build_samples(DailySeries(heads, inputs, []), ExperimentConfig(lags=["1", "rain=2"]))
    h, day = heads["h"].to_numpy(), heads.index[9]
    assert samples.head_changes.loc[day, "h"] == h[9] - h[8]
    assert samples.features.loc[day].to_dict() == {
        "h [t-1]": h[8],
        "change of h [t-1]": h[8] - h[7],
        "rain [t]": inputs["rain"].iloc[9],
        "rain [t-1]": inputs["rain"].iloc[8],
        "heat [t]": inputs["heat"].iloc[9],
    }


def test_no_lag_or_difference_crosses_a_gap():
    heads, inputs = random_series("h"), random_series("rain")
    days = heads.index
    samples = build_samples(
        DailySeries(heads.drop(days[20]), inputs.drop(days[40]), []), ExperimentConfig()
    )
    assert samples.head_changes.index.equals(days.delete([0, 1, 20, 21, 22, 40, 41, 42]))
    assert samples.dropped == {
        "no head on the day": 1,
        "no head on the day before, or on an earlier lag": 4,
        "no rain on the day, or on a lag": 3,
    }


@pytest.mark.parametrize(
    ("wells", "inputs", "design", "sizes"),
    [
        (
            ["AS1", "N4"],
            ["heat", "rain1", "rain2", "rain3", *(f"pump{n}" for n in range(16))],
            ExperimentConfig(hidden=[37, 39], lags=["1"], head_lags=1, day_number=True),
            [23, 37, 39, 2],
        ),
        (
            ["J17"],
            ["heat", "rain", "pumping", "peak"],
            ExperimentConfig(lags=["1", "rain=6", "pumping=4"], head_lags=1),
            [13, 40, 40, 1],
        ),
    ],
)
def test_the_papers_nets_can_be_stated(wells, inputs, design, sizes):
    samples = build_samples(DailySeries(random_series(*wells), random_series(*inputs), []), design)
    assert problem.untrained_model(samples, design.hidden, seed=0).sizes == sizes


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (ExperimentConfig(lags=["snow=2"]), "names 'snow', but the inputs are: rain"),
        (ExperimentConfig(lags=["99"]), "58 dropped: no rain"),
        (ExperimentConfig(start=pd.Timestamp("2020-01-01")), "0 days are left for training"),
        (ExperimentConfig(train_share=1), "0 for evaluation"),
    ],
)
def test_an_impossible_design_is_explained(design, message):
    with pytest.raises(StudyError, match=message):
        build_samples(DailySeries(random_series("h"), random_series("rain"), []), design)


def test_linear_regression_recovers_a_linear_aquifer():
    inputs = random_series("rain", "pump")
    heads = (300 + (2 * inputs["rain"] - inputs["pump"]).cumsum()).to_frame("h")
    samples = build_samples(DailySeries(heads, inputs, []), ExperimentConfig())
    model = problem.untrained_model(samples, [2], seed=0)
    predicted = problem.baseline_predictions(samples, model)["linear"]
    np.testing.assert_allclose(predicted, samples.head_changes, atol=1e-5)


def test_evaluation_days_cannot_influence_training(study, files, tmp_path):
    heads, inputs = random_series("h"), random_series("rain", "pump").assign(pump=0.0)
    words = ("--optimizers", *METHODS, *QUICK)
    first = study("aquifer", *files(heads, inputs), *words, out=tmp_path / "first")
    evaluation = heads.index[-first.results["days"]["evaluation"] :]
    for frame in (heads, inputs):
        frame.loc[evaluation] += np.random.default_rng(1).normal(0, 50, (len(evaluation), 1))
    second = study("aquifer", *files(heads, inputs), *words, out=tmp_path / "second")

    for name in METHODS:
        saved = [torch.load(outcome.out / f"{name}.pt") for outcome in (first, second)]
        for content in saved:
            del content["features"]["names"], content["head_changes"]["names"], content["kind"]
        torch.testing.assert_close(*saved, rtol=0, atol=0)
    for group in ("runs", "baselines"):
        for name, before in first.results[group].items():
            after = second.results[group][name]
            assert after["train_loss"] == before["train_loss"]
            assert after["evaluation_loss"] != before["evaluation_loss"]


def test_without_files_it_learns_a_simulated_aquifer_and_saves_what_it_reports(study):
    outcome = study("aquifer", "--optimizers", "lbfgs", "--iterations", 60, "--hidden", 8)
    run, no_change = outcome.results["runs"]["lbfgs"], outcome.results["baselines"]["no_change"]
    assert outcome.results["simulated"]
    assert "SIMULATED" in outcome.output
    assert run["evaluation_loss"] < no_change["evaluation_loss"] / 4
    plots = {path.stem for path in outcome.out.glob("*.png")}
    assert plots == {"errors", "convergence", "simulation"}

    (well,) = outcome.results["wells"]
    table = pd.read_csv(outcome.out / "predictions.csv")
    misses = (table[f"lbfgs head [{well}]"] - table[f"observed head [{well}]"]) ** 2
    for part, mean_square in misses.groupby(table["part"]).mean().items():
        assert run[f"{part}_rmse"] == pytest.approx([mean_square**0.5], rel=1e-4)
    features = build_samples(generate_series(), ExperimentConfig()).features
    reloaded = HeadModel.load(outcome.out / "lbfgs.pt").predict(features)
    np.testing.assert_allclose(reloaded[well], table[f"lbfgs change [{well}]"], atol=1e-6)


def test_names_of_wells_stay_text(study, files):
    wells = ["=1+1 [/bold]", r"$\nosuch$ :smile:"]
    words = files(random_series(*wells), random_series("rain"))
    outcome = study("aquifer", *words, "--head-columns", *wells, "--optimizers", "sgd", *QUICK)
    assert all(f"in the units of {well}" in outcome.output for well in wells)
    assert all(name[0].isalpha() for name in pd.read_csv(outcome.out / "predictions.csv"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--head", "absent.csv"], "absent.csv: cannot be read: No such file"),
        (["--inputs", "rain.csv"], "--inputs needs --head"),
        (["--hidden", "4", "0"], "--hidden"),
        (["--lags", "rain=-1"], "--lags takes DAYS or COLUMN=DAYS"),
        (["--lags", "100000"], "from 0 to 1,000, not '100000'"),
        (["--head-lags", "100000"], "--head-lags must be at most 1,000"),
        (["--input-columns", "snow"], "--input-columns needs --head"),
    ],
)
def test_the_command_refuses_bad_input_in_one_message(study, words, message):
    assert message in study("aquifer", *words, exit_code=2).output


def test_heads_alone_are_enough():
    samples = build_samples(DailySeries(random_series("h"), pd.DataFrame(), []), ExperimentConfig())
    assert list(samples.features) == ["h [t-1]", "change of h [t-1]"]
