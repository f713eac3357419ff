from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from torch_dfo.studies.control.episodes import RolloutResult, create_rollout_pool
from torch_dfo.studies.control.observations import ObservationFormat
from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.control.study import select_method
from torch_dfo.studies.control.task import DEFAULT_MAX_STEPS, Task
from torch_dfo.studies.control.training import EpisodeSeeds, Fitness, Run, train_policy
from torch_dfo.studies.settings import Settings


class CopyImageEnv(gym.Env):
    """Rewards an action that copies the observed image, and checks that actions are allowed."""

    observation_space = Box(0, 255, (2, 2), np.uint8)
    action_space = Box(
        np.array([[0, -np.inf], [0, 0]]), np.array([[1, np.inf], [np.inf, 1]]), dtype=np.float64
    )

    def __init__(self, action_space=None, fail_at=None, error=KeyboardInterrupt):
        self.action_space = action_space or self.action_space
        self.fail_at, self.error = fail_at, error

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None and seed == self.fail_at:
            raise self.error
        self.image = self.np_random.integers(256, size=(2, 2), dtype=np.uint8)
        return self.image, {}

    def step(self, action):
        assert action in self.action_space
        assert action.dtype == np.float64
        return self.image, -np.square(action - self.image / 255).sum(), True, False, {}


@pytest.fixture
def register_environment(monkeypatch):
    def register_spec(**kwargs):
        monkeypatch.setitem(
            gym.registry, "CopyImage-v0", EnvSpec("CopyImage-v0", CopyImageEnv, kwargs=kwargs)
        )
        return "CopyImage-v0"

    return register_spec


def run_episode(task, policy, seed):
    with task.create_environment() as env:
        observation, total, is_done = env.reset(seed=seed)[0], 0.0, False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, is_done = total + reward, terminated or truncated
    return total


def test_both_methods_and_their_saved_policies_solve_cartpole(run_study):
    invocation = run_study("control", "CartPole-v1", "--iterations", 60)
    assert [*invocation.results["runs"]] == ["awdo", "es"]
    assert (invocation.output_directory / "learning.png").stat().st_size > 0
    for name, run in invocation.results["runs"].items():
        assert run["stopped"] == "target"
        assert run["test_return"] >= invocation.results["threshold"] == 475
        assert run["evaluations"] == 25 * run["iterations"]
        policy = Policy.load(invocation.output_directory / f"policy-{name}.pt")
        assert run_episode(Task.from_name("CartPole-v1"), policy, seed=1) >= 475


def test_learns_any_box_of_actions_and_repeats(run_study, register_environment, device, tmp_path):
    arguments = (
        "control",
        register_environment(),
        "--optimizers",
        "es",
        "--iterations",
        60,
        "--device",
        device,
    )
    first, second = (
        run_study(*arguments, output_directory=tmp_path / name).results for name in "ab"
    )
    run = first["runs"]["es"]
    assert first["max_steps"] == DEFAULT_MAX_STEPS
    assert run["stopped"] == "budget"
    assert run["test_return"] > run["history"]["validation_return"][0] / 4
    assert run["test_return"] == second["runs"]["es"]["test_return"]


@pytest.mark.parametrize(("name", "workers"), [("CartPole-v1", 1), ("Pendulum-v1", 2)])
def test_a_population_gets_the_returns_that_each_policy_gets_alone(name, workers):
    task, seeds = Task.from_name(name, max_steps=30), [*range(45)]
    policies = [task.create_policy([4, 3], seed=0) for _ in range(3)]
    for param in (param for policy in policies for param in policy.parameters()):
        torch.nn.init.normal_(param)
    stacked, _ = torch.func.stack_module_state(policies)
    with create_rollout_pool(task, policies[0], workers) as run_rollouts:
        rollouts = run_rollouts({key: value.detach() for key, value in stacked.items()}, seeds)
    expected = [[run_episode(task, policy, seed) for seed in seeds[::11]] for policy in policies]
    np.testing.assert_allclose(rollouts.returns[:, ::11], expected, rtol=1e-3)
    assert rollouts.steps == (rollouts.returns.sum() if name == "CartPole-v1" else 3 * 45 * 30)


def test_training_validation_and_test_seeds_are_disjoint():
    seeds = EpisodeSeeds(0)
    used = [
        *seeds.test,
        *seeds.validation,
        *(s for g in range(50) for s in seeds.get_training_seeds(g, 3)),
    ]
    assert len(set(used)) == len(used)


@pytest.mark.parametrize(("last_return", "expected"), [(10.0, "target"), (0.0, "budget")])
def test_a_small_validation_stops_a_run_only_if_all_episodes_confirm_it(last_return, expected):
    task, seeds, counts = Task.from_name("CartPole-v1"), EpisodeSeeds(0), []

    def run_episodes(weights, episode_seeds):
        returns = [last_return if s in seeds.validation[10:] else 10.0 for s in episode_seeds]
        returns = np.tile(returns, (len(weights["mean"]), 1))
        if episode_seeds[0] in seeds.validation:
            counts.append(len(episode_seeds))
        return RolloutResult(returns, np.ones_like(returns), np.zeros((2, 4)))

    run = Run(select_method("es", task, 15), task.create_policy([], 0))
    train_policy(run, run_episodes, Settings(Path(), iterations=10), Fitness(1), target=9.0)
    assert run.stopped == expected
    assert run.history["iterations"] == ([0] if expected == "target" else [0, 5, 10])
    assert counts == [10, 40] * len(run.history["iterations"])


def test_sigint_keeps_the_policy_and_the_results(run_study, register_environment):
    invocation = run_study(
        "control",
        register_environment(fail_at=EpisodeSeeds(0).get_training_seeds(7, 3)[0]),
        exit_code=130,
    )
    assert [*invocation.results["runs"]] == ["awdo"]
    assert invocation.results["runs"]["awdo"]["stopped"] == "interrupted"
    assert invocation.results["runs"]["awdo"]["iterations"] == 7
    assert (invocation.output_directory / "policy-awdo.pt").exists()


def test_an_environments_error_is_raised_after_the_policy_is_saved(
    run_study, register_environment, tmp_path
):
    with pytest.raises(ZeroDivisionError):
        run_study(
            "control",
            register_environment(
                fail_at=EpisodeSeeds(0).get_training_seeds(7, 3)[0], error=ZeroDivisionError
            ),
        )
    assert Policy.load(tmp_path / "out" / "policy-awdo.pt").action_shape == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "cannot make the environment 'CartPol-v1'"),
        (["CartPole-v1", "--linear", "--hidden", "4"], "leave out --hidden"),
        (["CartPole-v1", "--population", "2"], "--population"),
        (["CartPole-v1", "--seconds", "0"], "--seconds must be a positive number"),
        (["CartPole-v1", "--sigma", "0"], "--sigma must be a positive number"),
        (["CartPole-v1", "--alive-bonus", "nan"], "--alive-bonus must be a finite number"),
        (["CartPole-v1", "--resume"], "--resume found no NAME-checkpoint.pt"),
        (["CartPole-v1", "--render"], "needs --replay FILE"),
        (["CartPole-v1", "--replay", "missing.pt"], "cannot read --replay missing.pt"),
        (["CopyImage-v0"], "acts in MultiBinary(2)"),
        (["CartPole-v1", "--optimizers", "mrw"], "no 'mrw'; choose from: wdo awdo es cmaes"),
        (["CartPole-v1", "--episodes", "0"], "--episodes"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(
    run_study, register_environment, arguments, message
):
    register_environment(action_space=MultiBinary(2))
    invocation = run_study("control", *arguments, exit_code=2)
    assert message in invocation.output
    assert not invocation.output_directory.exists()


@pytest.mark.parametrize("name", ["es", "cmaes"])
def test_a_resumed_run_equals_an_uninterrupted_one(run_study, tmp_path, name):
    arguments = ["control", "Pendulum-v1", "--max-steps", 5, "--normalize", "--population", 40]
    arguments += ["--episodes", 2]
    whole = run_study(
        *arguments, "--optimizers", name, "--iterations", 7, output_directory=tmp_path / "whole"
    )
    run_study(*arguments, "--optimizers", name, "--iterations", 3)
    resumed = run_study(*arguments, "--iterations", 7, "--resume")
    expected, actual = (invocation.results["runs"][name] for invocation in (whole, resumed))
    assert (actual["iterations"], actual["evaluations"]) == (7, 7 * 40)
    assert actual["history"]["iterations"] == [0, 5, 7]
    for key in ("test_return", "train_loss", "steps"):
        assert actual[key] == expected[key]

    path = resumed.output_directory / f"{name}-checkpoint.pt"
    content = path.read_bytes()
    rejected = run_study(*arguments, "--seed", 1, "--resume", exit_code=2)
    assert "has seed 0, and this command has 1" in rejected.output
    assert path.read_bytes() == content
    path.write_bytes(content[:100])
    assert "is not a saved" in run_study(*arguments, "--resume", exit_code=2).output


def test_seconds_replace_the_budget_of_generations(run_study, register_environment):
    arguments = "control", register_environment(), "--optimizers", "es", "--seconds", 1e-9
    run = run_study(*arguments).results["runs"]["es"]
    assert (run["iterations"], run["stopped"]) == (1, "budget")


def test_a_linear_policy_learns_from_discrete_observations_and_replays(run_study):
    arguments = "--optimizers", "cmaes", "--linear", "--iterations", 10, "--episodes", 10
    invocation = run_study("control", "Blackjack-v1", *arguments)
    run, path = invocation.results["runs"]["cmaes"], invocation.output_directory / "policy-cmaes.pt"
    assert Policy.load(path).sizes == [32 + 11 + 2, 2]
    assert run["validation_return"] > run["history"]["validation_return"][0]
    output = run_study("control", "Blackjack-v1", "--replay", path).output
    assert f"100 episodes: a return of {run['test_return']:.1f} ±" in output
    output = run_study("control", "CartPole-v1", "--replay", path, exit_code=2).output
    assert "has 45 inputs and 2 discrete actions, and CartPole-v1 has 4 inputs" in output


def test_a_rendered_replay_has_the_same_returns(run_study, monkeypatch, tmp_path):
    render = Mock(return_value=None)
    monkeypatch.setattr("gymnasium.envs.toy_text.FrozenLakeEnv.render", render)
    Task.from_name("FrozenLake-v1").create_policy([], seed=0).save(tmp_path / "policy.pt")
    arguments = "control", "FrozenLake-v1", "--replay", tmp_path / "policy.pt", "--episodes", 30
    expected = run_study(*arguments).output
    render.assert_not_called()
    assert run_study(*arguments, "--render").output == expected
    assert render.call_count > 30


def test_the_alive_bonus_changes_the_fitness_and_not_the_returns(run_study):
    arguments = "--optimizers", "es", "--iterations", 1, "--max-steps", 5, "--alive-bonus", 0.25
    run = run_study("control", "CartPole-v1", *arguments).results["runs"]["es"]
    assert (run["train_loss"], run["test_return"]) == (-3.75, 5)


@pytest.mark.parametrize(("name", "expected"), [("CartPole-v1", 1.0), ("Pendulum-v1", 3.0)])
def test_awdo_makes_long_moves_only_for_a_box_of_actions(name, expected):
    assert select_method("awdo", Task.from_name(name), 25).options["lr"] == expected


def test_runs_a_mujoco_task(run_study):
    pytest.importorskip("mujoco", reason="needs gymnasium[mujoco]")
    arguments = "--optimizers", "cmaes", "--linear", "--iterations", 5, "--max-steps", 5
    run = run_study("control", "Swimmer-v5", *arguments, "--episodes", 1).results["runs"]["cmaes"]
    assert run["validation_return"] > run["history"]["validation_return"][0]


def test_the_standardization_follows_all_observations():
    policy, observations = Policy([3, 2], 0, []), np.random.default_rng(0).normal(5, 2, (30, 3))
    for start, stop in ((0, 10), (10, 30)):
        part = observations[start:stop]
        policy.update_statistics(np.array([part.sum(0), (part**2).sum(0)]), len(part), stop)
    np.testing.assert_allclose(policy.mean, observations.mean(0), rtol=1e-5)
    np.testing.assert_allclose(policy.std, observations.std(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (Discrete(3, start=-1), 0, [0, 1, 0]),
        (MultiDiscrete([2, 3], start=[1, 0]), np.array([1, 2]), [1, 0, 0, 0, 1]),
        (Tuple([Discrete(2), Discrete(2)]), (1, 0), [0, 1, 1, 0]),
    ],
)
def test_discrete_observations_are_one_hot(space, observation, expected):
    assert ObservationFormat.from_space(space).encode_observation(observation).tolist() == expected
    assert ObservationFormat.from_space(Dict({"part": space})) is None


@pytest.mark.parametrize(
    ("name", "observation", "message"),
    [
        ("CartPole-v1", np.zeros(1), r"has shape \(1,\).* of shape \(4,\)"),
        ("CartPole-v1", np.zeros((2, 2)), r"has shape \(2, 2\)"),
        ("FrozenLake-v1", np.zeros(16), r"has shape \(16,\)"),
        ("FrozenLake-v1", -1, "the value -1.* from 0 to 15"),
    ],
)
def test_a_saved_policy_rejects_an_invalid_observation(name, observation, message, tmp_path):
    Task.from_name(name).create_policy([], seed=0).save(tmp_path / "policy.pt")
    with pytest.raises(ValueError, match=message):
        Policy.load(tmp_path / "policy.pt")(observation)
