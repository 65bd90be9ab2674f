"""The manual's PyTorch code and the examples run."""

import functools
import runpy
import sys

import pytest
import transformers

import budget
from tests.manual import TORCH, pages_with, run_page
from tests.processes import ROOT


@pytest.mark.parametrize("page", pages_with(TORCH))
def test_the_code_on_a_page_leaves_a_finished_run_and_can_be_run_again(page):
    for _ in range(2):
        (summary,) = run_page(page, TORCH)
        assert (summary["finished"], len(summary["jobs"])) == (True, 1)


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, "run", "1h", *arguments])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_the_loop_example_learns(monkeypatch):
    monkeypatch.setattr(budget, "Run", functools.partial(budget.Run, max_epochs=10))
    assert run_example(monkeypatch, "torch_loop.py")["run"].result.metrics["val_accuracy"] > 0.9


def test_the_fine_tune_example_on_a_tiny_encoder(monkeypatch):
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "="])}
    transformers.BertTokenizer(vocab=words).save_pretrained("tiny")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("tiny")
    short = functools.partial(transformers.TrainingArguments, max_steps=3)
    monkeypatch.setattr(sys.modules["transformers"], "TrainingArguments", short)
    result = run_example(monkeypatch, "transformers_finetune.py", "tiny")["limit"].result
    assert (result.step, list(result.metrics)) == (3, ["loss", "val_loss", "val_accuracy"])
