"""The manual's code and the examples run, and the manual names all that is public."""

import dataclasses
import importlib.util
import re
import shlex
from pathlib import Path

import pytest

import budget
import tpu
from budget.records import LoopRecord
from budget.report import command as report
from budget.report.figures import Figures
from budget.stops import Stop
from budget.store.summary import Result
from tests.manual import BLOCK, JAX, PAGES, TENSORFLOW, TORCH, code, pages_with, run_page
from tests.processes import ROOT, run
from tests.simulation import summary
from tpu.options import FitOptions, SetupOptions
from tpu.train import TaskOptions

EXAMPLES = ROOT / "examples"
GROUPS = (FitOptions, SetupOptions, TaskOptions)


def names_in(*classes):
    return [field.name for one in classes for field in dataclasses.fields(one)]


def commands(page, program):
    """The arguments of each call of `program` in the page's shell blocks."""
    lines = code(page, "sh").replace("\\\n", "").splitlines()
    calls = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in calls if words[:1] == [program]]


@pytest.mark.parametrize("page", pages_with(TENSORFLOW))
def test_the_code_on_a_page_runs_and_leaves_finished_runs_to_report_on(page, clock):
    assert {one["finished"] for one in run_page(page, TENSORFLOW)} == {True}
    for arguments in commands(page, "step-budget-report"):
        assert report.main(arguments) == 0


def test_no_example_has_a_fence_that_no_test_runs():
    fences = {kind for text in PAGES.values() for kind, _ in BLOCK.findall(text)}
    assert fences == {TENSORFLOW, JAX, TORCH, "sh", "text"}


def test_the_trainers_commands_have_flags_and_values_that_it_takes():
    calls = [arguments for page in PAGES for arguments in commands(page, "step-budget")]
    assert calls
    for arguments in calls:
        given = dict((word.removeprefix("--") + "=true").split("=")[:2] for word in arguments)
        assert (ROOT / given.pop("flagfile", "")).exists()
        for group in GROUPS:
            group.from_keywords({x: given.pop(x) for x in names_in(group) if x in given})
        assert given == {}


def test_the_make_targets_that_the_manual_names_exist():
    named = {x for text in PAGES.values() for x in re.findall(r"(?m)(?:`|^)make ([\w-]+)", text)}
    assert named - set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())) == set()


def test_the_reference_has_each_public_name_flag_field_and_reason_to_stop():
    flags = [f"--{name}" for name in names_in(*GROUPS)]
    fields = set(names_in(Result, LoopRecord, Figures)) - {"mean_loop_secs"}  # It is no column.
    names = [*budget.__all__, *tpu.__all__, *flags, *fields, *(stop.reason for stop in Stop)]
    reference = PAGES["docs/reference.md"]
    assert [name for name in names if not re.search(rf"[`.](--)?{name}\b", reference)] == []


def leads_somewhere(folder, link):
    name, _, anchor = link.partition("#")
    if not (anchor and (folder / name).exists()):
        return (folder / name).exists()
    titles = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", (folder / name).read_text()))
    return anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]


def test_links_lead_to_a_file_and_a_heading():
    broken = [
        (page, link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\(([^)]+)\)", BLOCK.sub("", text))
        if "://" not in link
        and not leads_somewhere((ROOT / page).parent, re.sub("^#", f"{Path(page).name}#", link))
    ]
    assert broken == []


def test_pages_that_the_source_names_exist():
    folders = ("budget", "tpu", "examples", "benchmarks", "configs", "tests")
    kinds = (".py", ".cfg", ".sbatch", ".service", ".yaml")
    paths = [x for folder in folders for x in (ROOT / folder).rglob("*") if x.suffix in kinds]
    named = {x for path in paths for x in re.findall(r"docs/[\w/-]+\.md[#\w-]*", path.read_text())}
    assert [link for link in named if not leads_somewhere(ROOT, link)] == []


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
