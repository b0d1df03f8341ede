"""The Trainer example from three rates, beside tuned runs: `python -m bench.fine_tune`."""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import transformers

from fastslope._control.autopilot.settings import PilotOptions
from fastslope.transformers import AutopilotCallback

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / "fine_tune.py"))


class TimedCallback(AutopilotCallback):
    """Counts the time in its own hooks, with its snapshots and rollbacks."""

    seconds = 0.0

    def on_step_end(self, *arguments, **others):
        start = time.thread_time()
        super().on_step_end(*arguments, **others)
        self.seconds += time.thread_time() - start


def run(name, lr, options):
    callbacks = [] if name == "schedule" else [TimedCallback(restarts=options.restarts)]
    with tempfile.TemporaryDirectory() as folder:
        setting = options.steps, options.seed, options.model
        trainer = EXAMPLE["build"](folder, lr, callbacks, *setting)
        trainer.remove_callback(transformers.PrinterCallback)
        if name.endswith("NaN"):
            EXAMPLE["spoil_batch"](trainer, options.steps * 3 // 5)
        start = time.thread_time()
        trainer.train()
        seconds = time.thread_time() - start
        metrics = trainer.evaluate()
    share = f"{callbacks[0].seconds / seconds:.2%}" if callbacks else ""
    figures = f"{metrics['eval_accuracy']:.1%} | {metrics['eval_loss']:.3f} | {seconds:.0f} s"
    print(f"| {name} | {lr:g} | {figures} | {share} |", flush=True)
    if callbacks and options.events:
        print(*callbacks[0].events, sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=float, nargs="*", default=[2e-4, 3e-4, 5e-4, 1e-3])
    parser.add_argument("--starts", type=float, nargs="*", default=[1e-6, 1e-4, 1e-2])
    parser.add_argument("--spoilt", type=float, nargs="*", default=[1e-4], help="with a NaN batch")
    parser.add_argument("--model", default=EXAMPLE["MODEL"])
    parser.add_argument("--restarts", type=int, default=PilotOptions.restarts)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--events", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| run | first rate | accuracy | loss | time | in the callback |\n" + "| --- " * 6 + "|")
    runs = {"schedule": options.grid, "Autopilot": options.starts, "Autopilot, NaN": options.spoilt}
    for name, rates in runs.items():
        for lr in rates:
            run(name, lr, options)
