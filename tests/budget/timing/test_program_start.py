"""Each check is an order of events, so it holds on a machine of any speed."""

import subprocess
import sys

NOW = "import time; print(time.monotonic())"
START = "from budget.timing.program_start import program_start; print(program_start())"


def test_imports_that_wait_are_charged_and_what_a_shell_did_before_them_is_not():
    waits = f"{NOW}; time.sleep(1.5); {START}"
    scripts = [
        f'"$0" -c "{NOW}"; sleep 5; exec "$0" -c "{START}"',
        f'exec "$0" -c "{waits}"',
        f'sleep 0.1; exec "$0" -c "import logging; {waits}"',
    ]
    shells = [
        subprocess.Popen(["bash", "-c", script, sys.executable], stdout=subprocess.PIPE)
        for script in scripts
    ]
    times = [map(float, shell.communicate()[0].split()) for shell in shells]
    assert [start > began for began, start in times] == [True, False, False]
