"""How good a model each way of training leaves, in the same wall time.

python -m benchmarks.learning --models mlp cnn text --contenders timed anneal --seeds 0 1 2

Each result is appended to a file, and the table shows the newest of each kind that is there. So a
part can be run again, and --table runs nothing. The time counts from when the imports and the data
are ready until the model is final. Its score is measured afterwards, and steers no choice.

The data is Fashion-MNIST (MIT licence; by Zalando Research), as in Debian's dataset-fashion-mnist.
"""

import argparse
import importlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import learning_peers

RATE = 1e-3
# For each: its module and class, and how its score is shown.
MODELS = {
    "mlp": ("learning_keras", "Network", "test accuracy, %", ".2f"),
    "cnn": ("learning_torch", "Convolutional", "test accuracy, %", ".2f"),
    "text": ("learning_keras", "Text", "validation loss", ".3f"),
}
OURS = {
    "anneal": (RATE, {"anneal": True}),
    "tune_low": (3e-5, {"tune_rate": True}),
    "tune_high": (3e-2, {"tune_rate": True}),
    "clean": (RATE, {"anneal": True, "rewind": 3}),
    "poisoned": (RATE, {"anneal": True, "rewind": 3}),
}
CONTENDERS = ("timed", "optuna", *OURS)
WITH_POISON = ("clean", "poisoned")
# Where the batches with a NaN are, as shares of the steps that `clean` took with the same seed.
POISONED_AT = (0.2, 0.45, 0.65)


def contend(model: str, contender: str, seed: int, secs: float, **more) -> dict:
    """What one contender does, in a process of its own."""
    module, name, *_ = MODELS[model]
    kind = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    subject = kind(more["data"], seed, holds_out=contender == "optuna")
    if contender == "optuna":
        importlib.import_module("optuna")
    with tempfile.TemporaryDirectory() as folder:
        until = time.monotonic() + secs
        if contender == "timed":
            found = learning_peers.timed(subject, RATE, until)
        elif contender == "optuna":
            found = learning_peers.search(subject, seed, until)
        else:
            rate, options = OURS[contender]
            options = options | {"model_dir": folder, "verbose": False}
            options |= {} if model == "cnn" else {"loop_form": more["loop_form"]}
            result = subject.fit(rate, until, more["poison"], options)
            found = {"steps": result.step, "rate": rate * result.rate_factor}
            found |= {"trials": len(result.trials), "rewinds": len(result.rewinds)}
            found["summary"] = json.loads(result.to_json())
        late_secs = time.monotonic() - until
    return {"score": subject.score(), "late_secs": late_secs, **found}


def measure(key: tuple[str, str, int], options: argparse.Namespace) -> None:
    model, contender, seed = key
    poison = [] if contender in WITH_POISON else None
    if contender == "poisoned":
        if (clean := (model, "clean", seed)) not in newest(options):
            measure(clean, options)
        poison = [round(share * newest(options)[clean]["steps"]) for share in POISONED_AT]
    task = {"model": model, "contender": contender, "seed": seed, "secs": options.secs}
    task |= {"data": options.data, "poison": poison, "loop_form": options.loop_form}
    python = options.torch_python if model == "cnn" else sys.executable
    code = f"import json, {__spec__.name} as b; print(json.dumps(b.contend(**{task!r})))"
    done = subprocess.run([python, "-c", code], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{contender} failed on {model}, with seed {seed}.")
    result = task | json.loads(done.stdout.splitlines()[-1])
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a") as file:
        print(json.dumps(result), file=file)
    print(*key, f"{result['score']:.4g} after {result['steps']:,} steps", file=sys.stderr)


def newest(options: argparse.Namespace) -> dict[tuple[str, str, int], dict]:
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = [one for one in map(json.loads, lines) if one["secs"] == options.secs]
    return {(one["model"], one["contender"], one["seed"]): one for one in results}


def spread(runs: list[dict], figure: str, form: str) -> str:
    values = [run.get(figure, 0) for run in runs]
    low, mean, high = (format(f(values), form) for f in (min, statistics.fmean, max))
    return mean if low == high else f"{mean} ({low} to {high})"


def print_tables(options: argparse.Namespace) -> None:
    results = newest(options)
    for model in options.models:
        *_, score, form = MODELS[model]
        print(f"\n{model} in {options.secs:g} s: the mean, and the least to the most\n")
        print(f"| | {score} | steps | peak rate | trials | rewinds | late |\n{'| --- ' * 7}|")
        for contender in CONTENDERS:
            if runs := [run for key, run in results.items() if key[:2] == (model, contender)]:
                forms = {"score": form, "steps": ",.0f", "rate": ".2g"}
                forms |= {"trials": ".3g", "rewinds": ".3g"}
                cells = [spread(runs, figure, one) for figure, one in forms.items()]
                late = f"{sum(run['late_secs'] > 0 for run in runs)} of {len(runs)}"
                print("|", " | ".join([contender, *cells, late]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--secs", type=float, default=30)
    parser.add_argument("--data", metavar="FOLDER", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--loop_form", default="auto", help="for tpu.fit")
    parser.add_argument("--torch_python", default=".venv-torch/bin/python")
    parser.add_argument("--results", type=Path, default="runs/learning.jsonl")
    parser.add_argument("--table", action="store_true", help="only print the results so far")
    options = parser.parse_args()
    contenders = [name for name in CONTENDERS if name in options.contenders and not options.table]
    for seed, model, contender in itertools.product(options.seeds, options.models, contenders):
        if model != "text" or contender not in WITH_POISON:
            measure((model, contender, seed), options)
    print_tables(options)


if __name__ == "__main__":
    main()
