import random
from pathlib import Path

import pytest
from absl import flags as absl_flags

from budget import UsageError
from budget.options import flags
from budget.options.config import Config
from budget.options.flags import expand

CLEAN = ["--time_budget=1 h", "--model_dir=runs/été 1", "--verbose"]


def test_a_flag_file_reads_the_same_however_it_was_saved():
    rng = random.Random(0)
    for _ in range(200):
        lines = []
        for flag in CLEAN:
            name, _, value = flag.partition("=")
            quote = rng.choice(["", '"', "'"])
            line = name + (rng.choice(["=", " = ", " "]) + quote + value + quote if value else "")
            lines += rng.choice([[], [""], ["# why"], ["  \t"]])
            lines.append(rng.choice(["", " "]) + line + rng.choice(["", "  ", "\t", "  # why"]))
        text = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n", "\r"]).join(lines)
        Path("a.cfg").write_bytes(text.encode())
        assert expand(["--flagfile=a.cfg"]) == CLEAN, text


def test_files_nest_and_keep_their_place_among_the_arguments():
    Path("a.cfg").write_text("--a=1\n--flagfile=b.cfg\n")
    Path("b.cfg").write_text("--b=2\n")
    assert expand(["--x", "--flagfile", "a.cfg", "--y"]) == ["--x", "--a=1", "--b=2", "--y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("--a=1".encode("utf-16"), "not UTF-8"),
        (b"--flagfile=a.cfg", "includes itself"),
        (b"#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=["missing", "utf-16", "circular", "huge"],
)
def test_bad_flag_files_name_their_cause(content, message):
    if content:
        Path("a.cfg").write_bytes(content)
    with pytest.raises(absl_flags.Error, match=message):
        expand(["--flagfile=a.cfg"])


@pytest.mark.parametrize(
    "line",
    [
        "--model_dir=runs/a #note",
        "--model_dir=runs/a\t# note",
        "--model_dir=runs/a // note",
        "--model_dir=runs/a \\",
        "--model_dir runs/a\\ # note",
        '--model_dir="runs/a" \\',
        "--model_dir=\u201cruns/a\u201d #note",
        "--model_dir\u00a0\u2018runs/a\u2019",
    ],
)
def test_what_follows_or_surrounds_a_value_is_no_part_of_it(line):
    Path("a.cfg").write_text(f"{line}\n--a='x #y --z' \n--b=c#d\n--verbose \\\n")
    assert expand(["--flagfile=a.cfg"]) == [
        "--model_dir=runs/a",
        "--a=x #y --z",
        "--b=c#d",
        "--verbose",
    ]


@pytest.mark.parametrize("line", ["--a=1 --b=2", "--a --b", "--a='1' --b='2'", '--a="x"y'])
def test_a_line_with_more_than_one_flag_and_value_is_refused(line):
    Path("a.cfg").write_text(f"# Mine.\n{line}")
    with pytest.raises(absl_flags.Error, match=r"Line 2 .* expected one flag"):
        expand(["--flagfile=a.cfg"])


@pytest.mark.parametrize("name", ['"runs/a', "\u201cruns/a\u201d"])
def test_a_quote_never_begins_a_folders_name(name):
    with pytest.raises(UsageError, match="no quote at its start"):
        Config(model_dir=name)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_clash_with_a_binarys_own_flag_names_the_prefix(ours_first, monkeypatch):
    defined = absl_flags.FlagValues()
    monkeypatch.setattr(absl_flags, "FLAGS", defined)
    steps = [
        lambda: flags.define([Config], "", "binary"),
        lambda: absl_flags.DEFINE_string("reserve", "seats", "", flag_values=defined),
    ]
    with pytest.raises(UsageError, match=r"--reserve is already defined.*prefix="):
        for step in steps if ours_first else reversed(steps):
            step()
        defined(["binary"])
        flags.read(Config, "")
