import json
from dataclasses import dataclass

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from anchorfit.cli import cli

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def get_finding(self, code):
        return next(finding for finding in self.json["findings"] if finding["code"] == code)


@pytest.fixture
def run():
    """Run the command line in this process. A traceback fails the test."""

    def invoke_cli(*arguments, stdin=None):
        result = CliRunner().invoke(
            cli, list(map(str, arguments)), input=stdin, catch_exceptions=False
        )
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return invoke_cli
