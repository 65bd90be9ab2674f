"""Fine-tunes a small encoder from the hub to tell Python's code from its documentation.

pip install './packaging/core[torch]' 'transformers[torch]'
python examples/transformers_finetune.py runs/encoder 1m
"""

import argparse
import inspect
import random
import sys
from pydoc_data.topics import topics

import transformers
from transformers.trainer_utils import get_last_checkpoint

import budget

folder, time_budget, *own = sys.argv[1:]
limit = budget.transformers.TimeBudget(time_budget)  # The time counts from here.

name = own[0] if own else "sentence-transformers/all-MiniLM-L6-v2"
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)

texts = inspect.getsource(argparse), "\n".join(topics.values())
lines = {x.strip(): label for label, text in enumerate(texts) for x in text.splitlines()[:2500]}
rows = [{**tokenizer(x, truncation=True), "label": label} for x, label in lines.items() if x]
random.shuffle(rows)

trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(folder, num_train_epochs=5, per_device_train_batch_size=16),
    train_dataset=rows[400:],
    eval_dataset=rows[:400],
    processing_class=tokenizer,
    compute_metrics=lambda x: {"accuracy": (x.predictions.argmax(1) == x.label_ids).mean()},
    callbacks=[limit],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
