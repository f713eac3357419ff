"""``aquifer fit`` and ``aquifer simulate``, as commands and as functions."""

import numpy as np
import pandas as pd
import pytest
import torch

from torch_dfo.studies.aquifer import AquiferModel, fit_model, simulate_heads
from torch_dfo.studies.aquifer.simulation import scenarios, selection
from torch_dfo.studies.aquifer.synthetic import generate_series
from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.settings import StudyError

SERIES = generate_series()
HEADS = SERIES.heads.iloc[365::14, 0].rename("head")
STRESSES = SERIES.inputs.set_axis(["rain (mm)", "temperature", "Well"], axis=1)
TEST_FROM = "2007-01-01"


@pytest.fixture(scope="module")
def result():
    return fit_model(HEADS, STRESSES, pumping="well", test_from=TEST_FROM)


@pytest.fixture
def few_settings(monkeypatch):
    monkeypatch.setattr(selection, "MAX_HALF_LIVES", (300,))
    monkeypatch.setattr(selection, "OTHER_REGULARIZATIONS", ())


@pytest.fixture
def files(tmp_path, monkeypatch, result):
    monkeypatch.chdir(tmp_path)
    HEADS.to_csv("heads.csv")
    STRESSES.iloc[:, :2].to_csv("weather.csv")
    STRESSES["Well"].to_csv("well.csv")
    result.model.save("model.pt")


def read_table(directory):
    return pd.read_csv(directory / "simulation.csv", index_col="date", parse_dates=True)


def compute_nse(table):
    table = table.dropna()
    return 1 - ((table.simulated - table.observed) ** 2).mean() / table.observed.var(ddof=0)


def test_fortnightly_heads_give_a_daily_simulation_and_correct_metrics(result):
    assert result.table.index.equals(STRESSES.index)
    test = result.table[TEST_FROM:].dropna()
    simulated, observed = test.simulated, test.observed
    terms = [
        simulated.corr(observed),
        simulated.std() / observed.std(),
        simulated.mean() / observed.mean(),
    ]
    metrics = result.metrics.loc["test", "model"]
    assert metrics["nse"] == pytest.approx(compute_nse(test))
    assert metrics["kge"] == pytest.approx(1 - np.linalg.norm(np.subtract(terms, 1)))
    assert metrics["rmse"] == pytest.approx(((simulated - observed) ** 2).mean() ** 0.5)
    assert metrics["coverage"] == observed.between(test.lower, test.upper).mean()
    assert metrics["nse"] > 0.9 > result.metrics.loc[("test", "seasonal mean"), "nse"]


@pytest.mark.usefixtures("few_settings")
def test_the_band_covers_about_95_percent_of_noisy_test_heads():
    heads = SERIES.heads.iloc[365:, 0]
    heads = heads + np.random.default_rng(0).normal(0, 1, len(heads))
    metrics = fit_model(heads, STRESSES, test_from=TEST_FROM).metrics
    assert metrics.loc[("test", "model"), "coverage"] == pytest.approx(0.95, abs=0.03)


@pytest.mark.usefixtures("few_settings")
def test_neither_test_heads_nor_the_column_order_change_the_simulation():
    changed = HEADS.mask(HEADS.index >= TEST_FROM, 50 - HEADS)
    first = fit_model(HEADS, STRESSES, test_from=TEST_FROM).table
    second = fit_model(changed, STRESSES.iloc[:, ::-1], test_from=TEST_FROM).table
    pd.testing.assert_frame_equal(first.iloc[:, :3], second.iloc[:, :3], check_exact=True)


@pytest.mark.usefixtures("few_settings")
def test_more_pumping_never_raises_the_head_even_if_the_data_say_so():
    heads = HEADS + STRESSES["Well"].ewm(halflife=10).mean()[HEADS.index] / 500
    random = np.random.default_rng(0)
    for pumping, can_rise in (("none", True), ("Well", False)):
        model = fit_model(heads, STRESSES, pumping=pumping).model
        for size in (1, 1e3, 1e6):
            base = STRESSES * random.uniform(0, 3, STRESSES.shape)
            extra = size * random.exponential(size=len(base)) * (random.random(len(base)) < 0.1)
            before, after = (
                simulate_heads(model, stresses).table.simulated
                for stresses in (base, base.assign(Well=base["Well"] + extra))
            )
            assert ((after - before).max() > 1e-12) == can_rise


@pytest.mark.usefixtures("few_settings")
def test_each_objective_improves_its_own_measure():
    noisy = HEADS + np.random.default_rng(0).normal(0, HEADS.std() / 2, len(HEADS))
    rmse, kge, threshold = (
        fit_model(noisy, STRESSES, objective=name).metrics.loc["training", "model"]
        for name in ("rmse", "kge", "threshold")
    )
    assert kge["kge"] > rmse["kge"]
    assert threshold["misjudged_days"] < rmse["misjudged_days"]


@pytest.mark.usefixtures("few_settings")
def test_temperature_is_used_for_snow_where_snow_delays_recharge():
    celsius, snowpack, water = STRESSES["temperature"] - 15, 0.0, []
    for rain, temperature in zip(STRESSES["rain (mm)"], celsius, strict=True):
        snowpack += rain
        water.append(0 if temperature < 0.5 else min(snowpack, rain + 4 * temperature))
        snowpack -= water[-1]
    heads = pd.Series(water, STRESSES.index).ewm(halflife=20).mean()[HEADS.index]
    stresses = {"rain": STRESSES["rain (mm)"], "temp (F)": 32 + 1.8 * celsius}
    with_snow = fit_model(heads, stresses, test_from=TEST_FROM)
    without = fit_model(heads, stresses, test_from=TEST_FROM, temperature="none")
    assert with_snow.settings["recharge_model"][0].startswith("snow")
    assert compute_nse(with_snow.table[TEST_FROM:]) > compute_nse(without.table[TEST_FROM:]) + 0.05


def test_a_saved_model_repeats_the_fit_on_any_part_of_the_stresses(result, tmp_path):
    result.model.save(tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt", weights_only=True)["format_version"] == 1
    model = AquiferModel.load(tmp_path / "model.pt")
    renamed = STRESSES.rename(columns={"rain (mm)": "RAIN"}).assign(unused=1)
    for start in ("2001", "2006"):
        table = simulate_heads(model, renamed[start:]).table
        np.testing.assert_allclose(table.iloc[:, :3], result.table[start:].iloc[:, :3], rtol=1e-12)


def test_leaving_the_training_range_is_reported(result):
    def get_warnings(scale):
        notes = simulate_heads(result.model, STRESSES["2002":"2006"], scale).notes
        return [note for note in notes if "outside the training range" in note]

    assert not get_warnings({})
    assert [note.split()[1] for note in get_warnings({"Well": 2})] == ["Well"]


def test_responses_have_the_sign_of_their_stress(result):
    responses = scenarios.compute_responses(result.model)
    assert responses["rain (mm)"].iloc[-1] > 0 > responses["Well"].iloc[-1]


@pytest.mark.usefixtures("files", "few_settings")
def test_the_commands_lead_from_files_to_a_scenario(study, tmp_path):
    stresses = ["--stresses", "weather.csv", "well.csv"]
    fit = study(
        "aquifer",
        "fit",
        "--heads",
        "heads.csv",
        *stresses,
        "--pumping",
        "Well",
        "--test-from",
        TEST_FROM,
    )
    fitted = read_table(fit.out)
    assert list(fitted) == ["simulated", "lower", "upper", "observed"]
    assert fitted.observed.dropna().tolist() == pytest.approx(HEADS.tolist())
    nse = fit.results["metrics"]["test"]["model"]["nse"]
    assert nse == pytest.approx(compute_nse(fitted[TEST_FROM:]))
    assert f"{nse:.3f}" in fit.output
    assert {path.name for path in fit.out.glob("*.png")} == {"simulation.png", "responses.png"}

    command = ["aquifer", "simulate", "--model", fit.out / "model.pt", *stresses]
    doubled = read_table(study(*command, "--scale", "well=2", out=tmp_path / "doubled").out)
    assert list(doubled) == list(fitted)
    assert (doubled.simulated < fitted.simulated)["2001-02":].all()
    (0 * STRESSES["Well"]).to_csv("well.csv")
    assert (read_table(study(*command).out).simulated > fitted.simulated)["2001-02":].all()
    pd.testing.assert_frame_equal(read_table(fit.out / "previous" / "1"), fitted)


FIT = "fit --heads heads.csv --stresses weather.csv well.csv"
SIMULATE = "simulate --model model.pt --stresses weather.csv well.csv"


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{FIT} --pumping pump", "--pumping names 'pump', but the inputs are: rain (mm)"),
        (f"{FIT} --stress-columns snow", "--stress-columns names 'snow'"),
        (f"{FIT} --test-from 2002-03-01", "5 heads are left for training"),
        (f"{FIT} --test-from 2030-01-01", "is after the last head"),
        (f"{FIT} --threshold 400", "--threshold 400 is outside the training heads"),
        (f"--seed 1 {FIT}", "options go after 'fit'"),
        (f"{SIMULATE} --scale Well", "--scale takes COLUMN=FACTOR"),
        (f"{SIMULATE} --scale pump=2", "--scale names 'pump'"),
        (f"{SIMULATE} --scale Well=nan", "needs a finite factor"),
        ("simulate --model model.pt --stresses weather.csv", "names 'Well', but the columns are"),
        ("simulate --model absent.pt --stresses well.csv", "absent.pt cannot be read"),
        ("simulate --model policy.pt --stresses well.csv", "policy.pt is not a saved AquiferModel"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(study, arguments, message):
    Policy([2, 2], 0, []).save("policy.pt")
    outcome = study("aquifer", *arguments.split(), exit_code=2)
    assert message in outcome.output
    assert not outcome.out.exists()


@pytest.mark.parametrize(
    ("heads", "stresses", "message"),
    [
        (HEADS.reset_index(drop=True), STRESSES, "heads needs a DatetimeIndex"),
        (HEADS * np.inf, STRESSES, "heads is infinite on 2002-01-01"),
        (HEADS * 0, STRESSES, "every training head equals 0"),
        (pd.concat([HEADS, HEADS + 1]), STRESSES, "heads has different values for 2002-01-01"),
        (HEADS.rename("Depth (m)"), STRESSES, "Give --depth"),
        (HEADS, STRESSES.assign(Well="on"), "stress 'Well' must hold numbers"),
        (HEADS, STRESSES.assign(Well=5), "its effect cannot be learned"),
        (HEADS, STRESSES.assign(Well=-STRESSES["Well"]), "give extraction as positive"),
    ],
)
def test_bad_series_are_refused(heads, stresses, message):
    with pytest.raises(StudyError, match=message):
        fit_model(heads, stresses, pumping="Well")


def test_a_stress_in_another_unit_is_refused(result):
    with pytest.raises(StudyError, match=r"fitted to 'rain \(mm\)', not to 'rain \(in\)'"):
        simulate_heads(result.model, STRESSES.rename(columns={"rain (mm)": "rain (in)"}))


def read_public_series(path):
    return pd.read_csv(path, index_col=0, parse_dates=True).squeeze()


@pytest.mark.parametrize(("interval", "min_nse"), [(1, 0.80), (14, 0.75)])
def test_the_challenge_well_is_simulated_five_years_ahead(reference_data, interval, min_nse):
    heads, all_heads, stresses = (
        read_public_series(reference_data / "challenge" / f"{name}.csv")
        for name in ("heads", "heads_full", "input_data")
    )
    test = fit_model(heads[::interval], stresses).table.assign(observed=all_heads)["2017":]
    assert compute_nse(test) >= min_nse
    assert 0.85 <= test.observed.between(test.lower, test.upper).mean() <= 0.99


def test_doubled_pumping_lowers_the_head_at_the_public_pumping_well(reference_data):
    heads, *series = (
        read_public_series(reference_data / "pastas" / f"{name}_wellex.csv")
        for name in ("head", "prec", "evap", "well")
    )
    stresses = {one.name: one for one in series}
    result = fit_model(heads, stresses, pumping="Well")
    doubled = simulate_heads(result.model, stresses, {"Well": 2}).table
    change = doubled.simulated - result.table.simulated
    assert change.max() <= 0
    assert change[stresses["Well"][change.index] > 0].mean() < -0.1
