"""Optimizers, averages and checkpoints. A size is the number of weights in all."""

import copy
import itertools
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch.optim import swa_utils

import fastslope as fs
import fastslope.torch as ft
from bench.optimizer_peers import DECAY, LR, TORCH
from bench.sweep.kinds import Work

SIZES = (613, 47_017, 2_500_009)
FOLDER = tempfile.TemporaryDirectory()


def _same(value):
    return value


class Weights(NamedTuple):
    count: int = 1  # of arrays
    weight: Callable = _same  # from a float32 array
    grad: Callable = _same
    tensor: Callable = torch.from_numpy  # a gradient as torch needs it
    nest: Callable = _same  # from a list of arrays
    leaves: Callable = _same

    def arrays(self, size, seed, convert=_same):
        values = np.random.default_rng(seed).random(size, np.float32) - np.float32(0.5)
        return [convert(part.copy()) for part in np.array_split(values, self.count)]

    def held(self, arrays):
        return arrays[0] if self.count == 1 else self.nest(arrays)


def _in_layers(arrays):
    pairs = enumerate(zip(arrays[::2], arrays[1::2], strict=True))
    return {f"layer{index}": {"kernel": kernel, "bias": bias} for index, (kernel, bias) in pairs}


def _of_layers(nest):
    return [array for layer in nest.values() for array in layer.values()]


def _double(array):
    return array.astype(np.float64)


def _parameter(array):
    return torch.nn.Parameter(torch.from_numpy(array))


def _bfloat16(array):
    return torch.from_numpy(array).bfloat16()


TENSORS = {
    "torch": Weights(1, torch.from_numpy, torch.from_numpy, _same),
    "58 torch parameters": Weights(58, _parameter, torch.from_numpy, _same),
    "torch bfloat16": Weights(1, _bfloat16, _bfloat16, _same),
}
HELD = {
    "float32": Weights(),
    "float64": Weights(1, _double, _double),
    "a list of 58 arrays": Weights(58),
    "a dict of 29 dicts": Weights(58, nest=_in_layers, leaves=_of_layers),
    **TENSORS,
}
STEPPED = {
    **HELD,
    "a strided gradient": Weights(
        grad=lambda a: np.repeat(a, 2)[::2], tensor=lambda g: torch.from_numpy(g.copy())
    ),
    "a JAX gradient": Weights(grad=jnp.asarray, tensor=torch.from_dlpack),
    "58 JAX gradients": Weights(58, grad=jnp.asarray, tensor=torch.from_dlpack),
}


def tensors(kind, size):
    return [torch.as_tensor(array).detach() for array in kind.arrays(size, 0, kind.weight)]


def gradients(kind, size):
    """Each step's are in other memory than the last one's, as in training."""
    return itertools.cycle([kind.held(kind.arrays(size, seed, kind.grad)) for seed in (1, 2)])


def torch_step(make, kind, size, parameters=None):
    parameters, grads = parameters or tensors(kind, size), gradients(kind, size)
    optimizer = make(parameters, lr=LR)

    def step():
        given = [next(grads)] if kind.count == 1 else kind.leaves(next(grads))
        for parameter, grad in zip(parameters, given, strict=True):
            parameter.grad = kind.tensor(grad)
        optimizer.step()

    return optimizer, step


def numpy_sgd(kind, size):
    weights, grads = kind.arrays(size, 0, kind.weight), gradients(kind, size)

    def step():
        given = [next(grads)] if kind.count == 1 else kind.leaves(next(grads))
        for array, grad in zip(weights, given, strict=True):
            array -= LR * np.asarray(grad)

    return step


def our_step(make, kind, size):
    optimizer = make(kind.held(kind.arrays(size, 0, kind.weight)), LR)
    grads = gradients(kind, size)
    return optimizer, lambda: optimizer.step(next(grads))


def stepping(make, rule):
    def contestants(kind, size):
        peers = {"torch": torch_step(TORCH[rule], kind, size)[1]}
        if rule == "SGD" and kind not in TENSORS.values():
            peers["NumPy"] = numpy_sgd(kind, size)
        return our_step(make, kind, size)[1], peers

    return Work(contestants, STEPPED, SIZES, threaded_from=SIZES[1])


def svrg(kind, size):
    optimizer = fs.SVRG(kind.held(kind.arrays(size, 0, kind.weight)), LR)
    full, first, second = (kind.arrays(size, seed, kind.grad) for seed in (1, 2, 3))
    optimizer.anchor(kind.held(full))
    weights = kind.arrays(size, 0, kind.grad)

    def peer():
        for array, grad, anchor_grad, full_grad in zip(weights, first, second, full, strict=True):
            array -= LR * (grad - anchor_grad + full_grad)

    return partial(optimizer.step, kind.held(first), kind.held(second)), {"by hand": peer}


def through_torch(kind, size):
    ours, peer = (torch_step(make, kind, size)[1] for make in (ft.AdamW, TORCH["AdamW"]))
    return ours, {"torch": peer}


def scheduled(option, size):
    """An option that changes at every step, as under a one-cycle schedule."""
    values = itertools.cycle(np.linspace(0.85, 0.95, 101).tolist())

    def in_groups(make):
        optimizer, step = torch_step(make, Weights(), size)
        return lambda: (optimizer.param_groups[0].update({option[0]: next(values)}), step())

    ours, step = our_step(partial(fs.SGD, momentum=0.9), Weights(), size)
    peers = {"torch": in_groups(TORCH["momentum"])}
    if option[1]:
        return in_groups(partial(ft.SGD, momentum=0.9)), peers
    return lambda: (setattr(ours, option[0], next(values)), step()), peers


def sixty_four(function):
    """One update in 64 also folds the average into float64."""
    return lambda: [function() for _ in range(64)]


def averaging(make):
    def contestants(kind, size):
        given = kind.arrays(size, 0, kind.weight)
        current = [torch.as_tensor(array).detach() for array in given]
        average = [tensor.clone() for tensor in current]
        peers = {"torch": partial(torch._foreach_lerp_, average, current, 1 - DECAY)}
        return sixty_four(partial(make().update, kind.held(given))), {
            n: sixty_four(p) for n, p in peers.items()
        }

    return Work(contestants, HELD, (*SIZES[:2], 600_011), 64, SIZES[1])


def module_average(layers, size):
    width = int((size / layers) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY))
    return partial(fs.EMA(DECAY).update, model), {"torch": partial(theirs.update_parameters, model)}


def reading(method):
    def contestants(kind, size):
        given, average, averages = (
            kind.held(kind.arrays(size, 0, kind.weight)),
            fs.EMA(DECAY),
            tensors(kind, size),
        )
        average.update(given)
        current = tensors(kind, size)

        def swapped():
            with average.swapped(given):
                pass

        def swapped_by_hand():
            kept = [tensor.clone() for tensor in current]
            torch._foreach_copy_(current, averages)
            torch._foreach_copy_(current, kept)

        if method == "swapped":
            return swapped, {"torch": swapped_by_hand}
        return lambda: average.value, {"torch": lambda: [tensor.clone() for tensor in averages]}

    return Work(contestants, SAVED, SIZES[::2], threaded_from=SIZES[1])


def checkpoints(kind, size):
    """Of Adam with its weights. Both files are made durable; only we verify the checksums."""
    ours, step = our_step(fs.Adam, kind, size)
    parameters = tensors(kind, size)
    theirs, their_step = torch_step(TORCH["AdamW"], kind, size, parameters)
    step(), their_step()
    path, their_path, partial_path = (Path(FOLDER.name, name) for name in "abc")

    def save():
        with open(partial_path, "wb") as file:
            torch.save((parameters, theirs.state_dict()), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial_path, their_path)

    def restore(saved, state):
        torch._foreach_copy_(parameters, saved)
        theirs.load_state_dict(state)

    fs.save(path, optimizer=ours), save()
    return {
        "state_dict": (
            lambda: ours.load_state_dict(ours.state_dict()),
            {"torch": lambda: restore(*copy.deepcopy((parameters, theirs.state_dict())))},
        ),
        "save": (partial(fs.save, path, optimizer=ours), {"torch": save}),
        "load": (
            partial(fs.load, path, optimizer=ours),
            {"torch": lambda: restore(*torch.load(their_path))},
        ),
    }


def flattening(count, size):
    arrays = Weights(count).arrays(size, 0)

    def peer():
        flat = np.concatenate([array.ravel() for array in arrays])
        ends = itertools.accumulate(array.size for array in arrays)
        return flat, [
            flat[end - a.size : end].reshape(a.shape) for a, end in zip(arrays, ends, strict=True)
        ]

    return partial(fs.flatten, arrays), {"NumPy": peer}


OPTIONS = {
    f"{name}{' through torch' * adapted}": (name, adapted)
    for adapted in (False, True)
    for name in ("lr", "momentum")
}
SAVED = {name: HELD[name] for name in ("float32", "a dict of 29 dicts", "58 torch parameters")}
WORK = {
    "`SGD.step`": stepping(fs.SGD, "SGD"),
    "`AdaGrad.step`": stepping(fs.AdaGrad, "AdaGrad"),
    "`RMSProp.step`": stepping(fs.RMSProp, "RMSProp"),
    "`AdamW.step`": stepping(fs.AdamW, "AdamW"),
    "`SVRG.step`": Work(svrg, HELD, SIZES, threaded_from=SIZES[1]),
    "`fastslope.torch.AdamW.step`": Work(through_torch, TENSORS, SIZES, threaded_from=SIZES[1]),
    "a new option, and a step": Work(scheduled, OPTIONS, SIZES[:2]),
    "`EMA.update`": averaging(partial(fs.EMA, DECAY)),
    "`SWA.update`": averaging(fs.SWA),
    "`EMA.update` of a module": Work(
        module_average, {"2 layers": 2, "29 layers": 29}, SIZES, threaded_from=SIZES[1]
    ),
    "`EMA.value`": reading("value"),
    "`EMA.swapped`": reading("swapped"),
    "`state_dict` and `load_state_dict`": Work(
        lambda *cell: checkpoints(*cell)["state_dict"], SAVED, SIZES[::2]
    ),
    "`save`": Work(lambda *cell: checkpoints(*cell)["save"], SAVED, SIZES[::2]),
    "`load`": Work(lambda *cell: checkpoints(*cell)["load"], SAVED, SIZES[::2]),
    "`flatten`": Work(flattening, {"2 arrays": 2, "58 arrays": 58}, SIZES[::2]),
}
