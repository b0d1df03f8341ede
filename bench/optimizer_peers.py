"""Each peer's fastest way to take a step, on its own copy of the same weights and gradients."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

LR, DECAY, CLIP, WEIGHT_DECAY = 1e-3, 0.999, 1.0, 0.01


@dataclass
class Contestant:
    step: object
    result: object  # gives the arrays to compare


def resnet50_shapes():
    shapes, inputs = [(64, 3, 7, 7), (64,), (64,)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions = [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            for shape in convolutions + [(4 * width, inputs, 1, 1)] * (block == 0):
                shapes += [shape, shape[:1], shape[:1]]
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def gpt2_shapes(width=768, layers=12, words=50257, places=1024):
    def linear(inputs, outputs):
        return [(inputs * width, outputs * width), (outputs * width,)]

    norm = [(width,), (width,)]
    layer = [*norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1)]
    return [(words, width), (places, width), *layer * layers, *norm]


TORCH = {
    "SGD": functools.partial(torch.optim.SGD, fused=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "AdaGrad": functools.partial(torch.optim.Adagrad, fused=True),
    "RMSProp": functools.partial(torch.optim.RMSprop, foreach=True),  # it has no fused mode
    "AdamW": functools.partial(torch.optim.AdamW, fused=True),
}


def deepspeed_adamw(parameters, lr):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(parameters, lr=lr, weight_decay=WEIGHT_DECAY, adamw_mode=True)


def with_torch(make, weights, grads, whole=False, device="cpu"):
    """`whole` adds clipping before the step and an EMA after it."""
    parameters = [torch.tensor(array, device=device) for array in weights]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = torch.tensor(grad, device=device)
    optimizer = make(parameters, lr=LR)
    if not whole:
        return Contestant(optimizer.step, lambda: parameters)
    averages = [parameter.clone() for parameter in parameters]

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, parameters, 1 - DECAY)

    return Contestant(step, lambda: parameters)


def with_optax(name, weights, grads, whole=False):
    import jax
    import optax

    rule = {
        "SGD": optax.sgd(LR),
        "momentum": optax.sgd(LR, 0.9),
        "AdaGrad": optax.adagrad(LR, initial_accumulator_value=0.0, eps=1e-20),
        "RMSProp": optax.rmsprop(LR, 0.99, eps_in_sqrt=False),
        "AdamW": optax.adamw(LR, weight_decay=WEIGHT_DECAY),
    }[name]
    rule = optax.chain(optax.clip_by_global_norm(CLIP), rule) if whole else rule

    @functools.partial(jax.jit, donate_argnums=0)
    def update(carried, grads):
        parameters, state, average = carried
        updates, state = rule.update(grads, state, parameters)
        parameters = optax.apply_updates(parameters, updates)
        return (
            parameters,
            state,
            average and optax.incremental_update(parameters, average, 1 - DECAY),
        )

    def copied(arrays):
        return [jax.numpy.array(array).block_until_ready() for array in arrays]

    given = copied(grads)
    carried = copied(weights), rule.init(given), copied(weights) if whole else None

    def step():
        nonlocal carried
        carried = update(carried, given)
        carried[0][0].block_until_ready()

    return Contestant(step, lambda: [np.array(array) for array in carried[0]])


def average_with_torch(kind, weights):
    """`swa_utils` as users call it, and the bare function inside it."""
    utils, module = torch.optim.swa_utils, torch.nn.ParameterList([torch.tensor(weights)])
    function = utils.get_ema_multi_avg_fn(DECAY) if kind == "EMA" else utils.get_swa_multi_avg_fn()
    model = utils.AveragedModel(module, multi_avg_fn=function)
    current, average = [torch.tensor(weights)], [torch.tensor(weights)]
    return {
        "torch AveragedModel": lambda: model.update_parameters(module),
        "torch multi_avg_fn": lambda: function(average, current, 100),
    }


def average_with_optax(weights):
    import jax
    import optax

    current, average = jax.numpy.array(weights), jax.numpy.array(weights)
    update = jax.jit(optax.incremental_update, donate_argnums=1, static_argnums=2)

    def step():
        nonlocal average
        average = update(current, average, 1 - DECAY).block_until_ready()

    return step
