"""Fine-tunes a pretrained MiniLM with the Trainer, from any rate, through one spoilt batch.

The task is to tell which package of Python's standard library a line of a docstring is from.
The model is sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0), cut to its first two layers.
"""

import argparse
import ast
import math
import random
import sysconfig
import tempfile
from pathlib import Path

import transformers

from fastslope.transformers import AutopilotCallback

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml"]
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def docstring_lines(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = isinstance(node, DOCUMENTED) and ast.get_docstring(node)
            yield from (line.strip() for line in (text or "").splitlines() if len(line.split()) > 5)


def datasets(tokenizer):
    labels = {line: n for n, package in enumerate(PACKAGES) for line in docstring_lines(package)}
    tokens = tokenizer(list(labels), truncation=True, max_length=20)["input_ids"]
    rows = [{"input_ids": ids, "labels": n} for ids, n in zip(tokens, labels.values(), strict=True)]
    random.Random(0).shuffle(rows)
    return rows[len(rows) // 4 :], rows[: len(rows) // 4]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def build(folder, lr, callbacks, steps=500, seed=0, name=MODEL):
    """A Trainer which, without callbacks, warms up and decays linearly."""
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(PACKAGES), num_hidden_layers=2
    )
    model.get_input_embeddings().requires_grad_(False)
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=lr,
        max_steps=steps,
        warmup_steps=steps // 20,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=128,
        seed=seed,
        logging_steps=100,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    training, held_out = datasets(tokenizer)
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=callbacks,
    )


def spoil_batch(trainer, step):
    """Its loss and gradients are NaN, and so are the weights after it."""
    trainer.model.classifier.register_forward_hook(
        lambda layer, _, logits: logits * math.nan if trainer.state.global_step == step else None
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-2, help="the rate to start from")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    autopilot = AutopilotCallback()
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(folder, options.lr, [autopilot], options.steps)
        spoil_batch(trainer, options.steps * 3 // 5)
        trainer.train()
        print(*autopilot.events, sep="\n")
        print(f"held-out accuracy {trainer.evaluate()['eval_accuracy']:.1%}")
