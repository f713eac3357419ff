import sys

import pytest

from torch_dfo.__main__ import main


def test_a_missing_extra_is_named_and_installed_from_a_path(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_dfo.cli")
    monkeypatch.setitem(sys.modules, "typer", None)
    with pytest.raises(SystemExit, match=r'needs typer.*pip install "\.\[studies\]"'):
        main()


@pytest.mark.parametrize("command", ["mnist", "aquifer"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--optimizers", "sgd", "adam"], "no 'adam'; choose from: sgd"),
        (["--optimizers=sgd", "adam"], "no 'adam'"),
        (["--iterations", "0"], "--iterations"),
        (["--seconds", "-1"], "--seconds must be a positive number"),
        (["--device", "gpu"], "--device gpu cannot be used"),
        (["--device", "cuda:99"], "--device cuda:99 cannot be used"),
    ],
)
def test_invalid_options_are_rejected_before_anything_is_written(
    run_study, command, arguments, message
):
    invocation = run_study(command, *arguments, exit_code=2)
    assert message in invocation.output
    assert not invocation.output_directory.exists()


@pytest.mark.parametrize("command", ["mnist", "aquifer", "control CartPole-v1"])
def test_an_unusable_output_directory_is_rejected_before_training(run_study, command, tmp_path):
    existing_file = tmp_path / "notes.txt"
    existing_file.write_text("mine")
    assert (
        "cannot write to --out"
        in run_study(*command.split(), exit_code=2, output_directory=existing_file).output
    )
    assert existing_file.read_text() == "mine"
