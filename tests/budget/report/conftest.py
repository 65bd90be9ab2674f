import json

import pytest

from budget.report.command import main


@pytest.fixture
def report(capsys):
    def read(*arguments):
        capsys.readouterr()
        assert main(["run", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return read
