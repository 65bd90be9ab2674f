"""The manual's code and the examples run, and the manual names all that is public."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest

import budget
import tpu
from tests.processes import ROOT, run
from tests.simulation import summary
from tpu.options import FitOptions, SetupOptions
from tpu.train import TaskOptions

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python\n" in PAGES[page] and page.name != "jax.md"],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs_and_leaves_a_finished_run(page, clock):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    exec(compile(code, page.name, "exec"), {})
    assert {summary(folder)["finished"] for folder in Path("runs").iterdir()} == {True}


def test_the_manual_names_each_public_name_and_flag():
    manual = "".join(PAGES.values())
    groups = (FitOptions, SetupOptions, TaskOptions)
    flags = [f"--{field.name}" for group in groups for field in dataclasses.fields(group)]
    names = [*budget.__all__, *tpu.__all__, *flags]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


def test_links_lead_somewhere():
    links = [
        (page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^)#]+)", text)
    ]
    assert [
        link for page, link in links if "://" not in link and not (page.parent / link).exists()
    ] == []


def test_a_users_own_binary():
    status, log = run(EXAMPLES / "own_binary.py", "--max_epochs=3", "--model_dir=run")
    assert (status, summary()["step"]) == (0, 336), log


@pytest.mark.slow
def test_the_callbacks_example_under_mirrored():
    flags = ["--cpu_devices=2", "--target_loop_secs=0.5", "--max_epochs=2", "--model_dir=run"]
    status, log = run(EXAMPLES / "tpu_callbacks.py", *flags)
    assert status == 0, log
    assert "Strategy: mirrored" in log
    assert Path("runs/epochs.csv").read_text().splitlines()[-1].startswith("    2,")


@pytest.mark.slow
def test_two_local_workers_from_one_command():
    status, log = run(EXAMPLES / "two_workers.py", "--model_dir=run", "--max_steps=50")
    assert (status, summary()["step"]) == (0, 50), log


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_the_jax_runner_trains_and_resumes_without_tensorflow():
    for _ in range(2):
        status, log = run("-X", "importtime", EXAMPLES / "jax_runner.py", "run")
        assert status == 0
        assert not re.search(r"\| +tensorflow$", log, re.MULTILINE)
    first, second = summary()["jobs"]
    assert 0 < first["last_step"] == second["first_step"] < second["last_step"]
