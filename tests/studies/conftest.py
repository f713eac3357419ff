import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from torch_dfo.cli import app


@pytest.fixture
def reference_data():
    """Public data whose licences keep them out of the repository."""
    directory = Path(__file__).parents[3] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the reference data are not in ../shared/data")
    return directory


@pytest.fixture
def run_study(tmp_path):
    """Runs a subcommand. The result has `output`, `output_directory` and `results`."""

    def invoke_command(*command, exit_code=0, output_directory=tmp_path / "out"):
        arguments = [*map(str, command), "--out", str(output_directory)]
        invocation = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert invocation.exit_code == exit_code, invocation.output
        invocation.output_directory = output_directory
        if (output_directory / "results.json").exists():
            invocation.results = json.loads((output_directory / "results.json").read_text())
        return invocation

    return invoke_command
