"""What the names of columns mean."""

import functools
import re

# What a console's lines hold without naming it.
LINE_COUNTER, OUTER_COUNTER = "line counter", "outer counter"
BAR_COUNTER, COUNTER_END = "bar counter", "counter end"

# How plainly a name means the loss. A held-out loss ranks `HELD_OUT` behind its training twin.
PLAIN, TOTAL, TERM, SYNONYM, HELD_OUT = range(5)

_TRAIN = {"train", "training", "trn", "tr", "learn"}
_HELD_OUT = {"val", "valid", "validation", "validating", "validate", "eval", "evaluation"}
_HELD_OUT |= {"evaluating", "test", "testing", "dev", "tel"}
_NEUTRAL = {"step", "steps", "batch", "minibatch", "iter", "iteration", "epoch", "current"}
_NEUTRAL |= {"is", "of", "was", "loss", "losses"}
_TOTALS = {"total", "tot", "avg", "average", "mean", "running", "lm", "overall", "value"}
_TOTALS |= {"all", "sum", "combined"}
_SYNONYMS = {"trl", "tel", "nll", "cost", "objective", "xent"}
_ERRORS = {"mse", "rmse", "mae", "l1", "l2"}  # losses only where nothing else qualifies them
_ABOUT_A_LOSS = {"scale", "scaler", "scaling", "min", "max", "best", "std", "weight", "weights"}
_ABOUT_A_LOSS |= {"coef", "time", "lambda"}
_TERMS = {"box", "bbox", "cls", "obj", "dfl", "mask", "seg", "dice", "kl", "recon", "reg", "aux"}
_TERMS |= {"iou", "kld", "rec", "ctc", "tok"}
_OPPONENTS = {"g", "d", "gen", "generator", "dis", "disc", "discriminator", "real", "fake", "adv"}
_OPPONENTS |= {"actor", "critic", "policy", "value", "q", "qf"}

# Best first. A step may start again in each epoch.
_STEPS = ["globalstep", "step", "currentstep", "iteration", "iter", "itr", "it", "numupdate"]
_STEPS += ["update", "nupdate", "totaltimestep", "timetotaltimestep", "timestep", "batch"]
_STEPS += ["batchidx", "s", "barcounter", "linecounter"]
_EPOCHS = ["epoch", "currentepoch", "ep", "episode", "round", "outercounter"]
_SECTIONS = {"trainer", "misc", "charts", "progress"}

# Columns whose text says which series a row belongs to.
_LABELS = {
    "metric": {"tag", "metric", "metric_name", "key", "name", "variable"},
    "phase": {"phase", "split", "mode", "stage", "set", "subset", "dataset", "type", "event"},
    "run": {"run", "run_id", "run_name", "model", "seed", "fold", "experiment"},
    "rank": {"rank", "global_rank"},
    "loop": {"counter_end"},
}

_WORD = re.compile(r"\b[Ll][12]\b|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_IGNORED = re.compile(r" \((from line )?\d+\)$|'s\b")
_JOINED = re.compile(r"(?i)(train|val|valid|test|eval|total|avg)(?=loss)")
_SPELLINGS = re.compile(
    r"(?i)(?P<xent>cross[-_ ]?entropy)|(?P<loss>[损損]失)|(?P<train>训练)|(?P<val>验证|测试)"
)


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a name, less the run's name that W&B puts before " - "."""
    metric = _JOINED.sub(r"\1 ", _IGNORED.sub("", name).rsplit(" - ", 1)[-1])
    metric = _SPELLINGS.sub(lambda match: f" {match.lastgroup} ", metric)
    return tuple(word.lower() for word in _WORD.findall(metric))


def is_held_out(name: str) -> bool:
    return not _HELD_OUT.isdisjoint(words(name))


def is_phase(word: str) -> bool:
    return word.lower() in _TRAIN or word.lower() in _HELD_OUT


@functools.lru_cache(4096)
def loss_rank(name: str) -> int | None:
    """How plainly a name means the training loss, from 0; None if it means no loss."""
    parts = set(words(name))
    rest = parts - _TRAIN - _HELD_OUT - _NEUTRAL
    behind = HELD_OUT * is_held_out(name)
    if parts & _ABOUT_A_LOSS:
        return None
    if not any(word.endswith(("loss", "losses")) for word in parts):
        is_error = rest & _ERRORS and all(word in _ERRORS or word.isdigit() for word in rest)
        return SYNONYM + behind if parts & _SYNONYMS or is_error or parts == {"learn"} else None
    # "value loss" is one term of an actor-critic's loss, but "loss value" is the loss.
    is_total = rest <= _TOTALS and words(name)[-2:] != ("value", "loss")
    return behind + (PLAIN if not rest else TOTAL if is_total else TERM)


def is_loss(name: str) -> bool:
    return loss_rank(name) is not None


def add_up(names: list[str]) -> bool:
    """Whether losses are the terms of one objective, and not those of rivals or of several runs."""
    parts = [{word for word in words(name) if not word.isdigit()} for name in names]
    every = set().union(*parts)
    alike = len(set(map(frozenset, parts))) < len(parts) or any(" - " in name for name in names)
    return bool(every & _TERMS) and not every & _OPPONENTS and not alike


def is_gradient_norm(name: str) -> bool:
    key = "".join(word for word in words(name) if word not in _TRAIN)
    return key in ("gradnorm", "gradientnorm", "gnorm")


def is_anonymous(name: str) -> bool:
    """Whether a name says nothing of what was measured."""
    return re.fullmatch(r"values?|y|0|#|column \d+", name.lower()) is not None


def label_kind(name: str) -> str | None:
    key = "_".join(words(name))
    return next((kind for kind, keys in _LABELS.items() if key in keys), None)


def is_known(name: str) -> bool:
    """Whether a name means a loss or a counter."""
    return is_counter(name) or is_loss(name)


def is_context(name: str) -> bool:
    """Whether a column is read beside whichever series is chosen."""
    return is_counter(name) or is_gradient_norm(name) or label_kind(name) is not None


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
            if spelling in known and not name.endswith("/s"):
                ranked.append((known.index(spelling), len(name), name))
                break
    return [name for *_, name in sorted(ranked)]
