"""Runs the demo again and again on each back end, and times each process from the outside.

python -m benchmarks.on_time --runs=10
python -m benchmarks.on_time --runs=3 --busy
"""

import argparse
import contextlib
import csv
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUDGET_SECS, TARGET_SECS = 30, 0.5
BACKENDS = ("tensorflow", "jax")


def come_and_go(seed: int) -> None:
    """Keeps a core busy for 1 to 4 s, and then rests for 1 to 4 s."""
    rng = random.Random(seed)
    while True:
        until = time.monotonic() + rng.uniform(1, 4)
        while time.monotonic() < until:
            pass
        time.sleep(rng.uniform(1, 4))


@contextlib.contextmanager
def busy(processes: int, seed: int):
    others = [multiprocessing.Process(target=come_and_go, args=(seed,)) for _ in range(processes)]
    for process in others:
        process.start()
    try:
        yield
    finally:
        for process in others:
            process.kill()


def demo(checkout: str, backend: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--flagfile=configs/digits.cfg", f"--backend={backend}", f"--model_dir={folder}"]
        began = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "tpu.train", *flags],
            cwd=checkout,
            capture_output=True,
            check=True,
        )
        secs = time.monotonic() - began
        summary = json.loads(Path(folder, "summary.json").read_text())
        with open(Path(folder, "loops.csv"), newline="") as file:
            rows = list(csv.DictReader(file))[5:]
    spent = summary["time_secs"]
    return {
        "share": spent["train"] / (BUDGET_SECS - spent["startup"]),
        "secs": {
            "start-up": spent["startup"],
            "compiling and trials": spent["compile"],
            "training": spent["train"],
            "all else": secs - spent["startup"] - spent["compile"] - spent["train"],
            "unused": BUDGET_SECS - secs,
        },
        "accuracy": summary["metrics"].get("val_accuracy", 0),
        "steps": summary["step"],
        # Those that aimed at the target. The deadline makes the last ones shorter.
        "loops": [
            float(row["loop_secs"]) / TARGET_SECS for row in rows if row["cut_by"] in ("", "target")
        ],
    }


def report(name: str, runs: list[dict]) -> None:
    shares, unused = [run["share"] for run in runs], [run["secs"]["unused"] for run in runs]
    secs = {part: statistics.median(run["secs"][part] for run in runs) for part in runs[0]["secs"]}
    loops = [loop for run in runs for loop in run["loops"]]
    print(
        name,
        f"late: {sum(one < 0 for one in unused)} of {len(runs)}; least unused: {min(unused):.2f} s",
        f"share after start-up that trains: {statistics.median(shares):.1%}"
        f" ({min(shares):.1%} to {max(shares):.1%})",
        "median seconds: " + ", ".join(f"{part} {one:.2f}" for part, one in secs.items()),
        f"lowest accuracy: {min(run['accuracy'] for run in runs):.3f}",
        f"median steps: {statistics.median(run['steps'] for run in runs):,.0f}",
        f"loops after the fifth within 20% of the target:"
        f" {statistics.mean(abs(one - 1) <= 0.2 for one in loops):.1%} of {len(loops)}",
        f"over 1.2 times the target: {sum(one > 1.2 for one in loops)}; longest: {max(loops):.2f}",
        sep="\n  ",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="on each back end")
    parser.add_argument("--backend", action="append", choices=BACKENDS)
    parser.add_argument(
        "--busy", type=int, nargs="?", const=1, default=0, help="processes that come and go"
    )
    parser.add_argument("--beside", metavar="DIR", help="another checkout, run in turns with this")
    options = parser.parse_args()
    checkouts = filter(None, (".", options.beside))
    runs = {(one, backend): [] for one in checkouts for backend in options.backend or BACKENDS}
    for seed in range(options.runs):
        for (checkout, backend), done in runs.items():
            with busy(options.busy, seed):
                done.append(demo(checkout, backend))
            print(checkout, backend, f"{done[-1]['share']:.1%}", flush=True)
    for (checkout, backend), done in runs.items():
        report(f"{checkout} on {backend}", done)


if __name__ == "__main__":
    main()
