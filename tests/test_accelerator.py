"""`make test-accelerator`, where it cannot run and where a check fails."""

from pathlib import Path

from tests.processes import run


def test_what_a_python_lacks_is_named_with_no_traceback():
    status, log = run("-S", "-m", "benchmarks.accelerator")
    assert status == 1 and "lacks jax or torch, absl-py" in log and "Traceback" not in log


def test_a_framework_that_is_broken_fails_the_command():
    Path("torch.py").write_text("raise OSError('no driver')")
    status, log = run("-m", "benchmarks.accelerator", "--framework=torch")
    assert status == 1 and "no driver" in log and "FAILED" in log and "Traceback" not in log
