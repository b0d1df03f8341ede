"""What the names of columns mean."""

import functools
import re

_TRAIN = {"train", "training", "trn", "tr"}
_HELD_OUT = {"val", "valid", "validation", "validating", "eval", "evaluation", "evaluating"}
_HELD_OUT |= {"test", "testing", "dev", "tel"}
_PERIOD = {"step", "batch", "iter", "iteration", "epoch"}
_AGGREGATE = {"total", "avg", "average", "mean", "running", "lm", "overall", "value"}
_SYNONYMS = {"trl", "tel", "nll", "cost", "objective", "xent", "crossentropy"}
_ABOUT_A_LOSS = {"scale", "scaler", "min", "max", "best", "std", "weight", "coef", "time", "lambda"}

# Best first. A step may start again in each epoch.
_STEPS = ["globalstep", "step", "currentstep", "iteration", "iter", "itr", "it", "numupdate"]
_STEPS += [
    "update",
    "nupdate",
    "totaltimestep",
    "timetotaltimestep",
    "timestep",
    "batch",
    "batchidx",
    "s",
]
_SECTIONS = {"trainer", "misc", "charts", "progress"}
_EPOCHS = ["epoch", "currentepoch", "ep", "episode", "round"]

# Columns whose text says which series a row belongs to.
_LABELS = {
    "metric": {"tag", "metric", "metric_name", "key", "name", "variable"},
    "phase": {"phase", "split", "mode", "stage", "set", "subset", "dataset", "type", "event"},
    "run": {"run", "run_id", "run_name", "rank", "model", "seed", "fold", "experiment"},
}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_REPEAT = re.compile(r" \((from line )?\d+\)$")
_JOINED = re.compile(r"(?i)(train|val|valid|test|eval|total|avg)(?=loss)")


def words(name: str) -> list[str]:
    """The words of a name, less the run's name that W&B puts before " - "."""
    metric = _JOINED.sub(r"\1 ", _REPEAT.sub("", name).rsplit(" - ", 1)[-1])
    return [word.lower() for word in _WORD.findall(metric)]


@functools.lru_cache(4096)
def is_held_out(name: str) -> bool:
    return not _HELD_OUT.isdisjoint(words(name))


def is_phase(word: str) -> bool:
    return word.lower() in _TRAIN or word.lower() in _HELD_OUT


@functools.lru_cache(4096)
def loss_rank(name: str) -> int | None:
    """How plainly a name means the training loss, from 0; None if it means no loss."""
    parts = {"loss" if word == "losses" else word for word in words(name)}
    named = any(word.endswith("loss") for word in parts)
    if parts & _ABOUT_A_LOSS or not (named or parts & _SYNONYMS):
        return None
    if parts & _HELD_OUT:
        return 4
    if not named:
        return 3
    rest = parts - _TRAIN - _PERIOD - {"loss"}
    if not rest:
        return 0
    # "value loss" is one term of an actor-critic's loss, but "loss value" is the loss.
    return 1 if rest <= _AGGREGATE and words(name)[-2:] != ["value", "loss"] else 2


def is_anonymous(name: str) -> bool:
    """Whether a name says nothing of what was measured."""
    return re.fullmatch(r"values?|y|0|column \d+", name.lower()) is not None


def label_kind(name: str) -> str | None:
    key = "_".join(words(name))
    return next((kind for kind, keys in _LABELS.items() if key in keys), None)


def is_known(name: str) -> bool:
    """Whether a name means a loss or a counter."""
    return is_counter(name) or loss_rank(name) is not None


def step_names(names: list[str]) -> list[str]:
    return _counters(names, _STEPS)


def epoch_names(names: list[str]) -> list[str]:
    return _counters(names, _EPOCHS)


@functools.lru_cache(4096)
def is_counter(name: str) -> bool:
    return bool(_counters([name], _STEPS + _EPOCHS))


def _counters(names: list[str], known: list[str]) -> list[str]:
    ranked = []
    for name in names:
        key = "".join(word for word in words(name) if word not in _TRAIN | _SECTIONS)
        for spelling in (key, key.removesuffix("s"), key.removesuffix("num")):
            if spelling in known:
                ranked.append((known.index(spelling), len(name), name))
                break
    return [name for *_, name in sorted(ranked)]
