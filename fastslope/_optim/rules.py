"""The built-in optimizers. Defaults and results are those of `torch.optim`."""

import math
from typing import Any, ClassVar

from fastslope._optim.optimizer import Optimizer
from fastslope.ops import maximum, sqrt, where

_NOT_NEGATIVE = (0.0, math.inf)
_BELOW_ONE = (0.0, 1.0, "[)")


class SGD(Optimizer):
    """Stochastic gradient descent: `m = momentum*m + g; w -= lr*m`.

    With `nesterov`, `w -= lr*(g + momentum*m)` (Sutskever et al., 2013). The rate is outside the
    velocity, so a new rate acts at once.

    >>> import numpy as np
    >>> weights = np.ones(2)
    >>> optimizer = SGD(weights, lr=0.25, momentum=0.5)
    >>> for _ in range(2):
    ...     _ = optimizer.step(np.array([1.0, 2.0]))
    >>> weights
    array([ 0.375, -0.25 ])
    """

    limits: ClassVar = {"momentum": _NOT_NEGATIVE, "dampening": (0.0, 1.0)}

    @staticmethod
    def rule(
        w: Any,
        g: Any,
        velocity: Any,
        *,
        t: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> Any:
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum above zero, and no dampening")
        if not momentum:
            return w - lr * g, velocity
        velocity = momentum * velocity + (where(t > 1, 1 - dampening, 1) * g if dampening else g)
        return w - lr * (g + momentum * velocity if nesterov else velocity), velocity


class AdaGrad(Optimizer):
    """`r += g²; w -= lr*g / (sqrt(r) + eps)` (Duchi et al., 2011).

    optax puts `eps` under the root and starts `r` at 0.1.
    """

    limits: ClassVar = dict.fromkeys(
        ("eps", "lr_decay", "initial_accumulator_value"), _NOT_NEGATIVE
    )

    @staticmethod
    def rule(
        w: Any,
        g: Any,
        sum_of_squares: Any,
        *,
        t: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
    ) -> Any:
        if initial_accumulator_value:  # a sum is below it only until its first update
            sum_of_squares = maximum(sum_of_squares, initial_accumulator_value)
        sum_of_squares = sum_of_squares + g * g
        rate = lr / (1 + (t - 1) * lr_decay)
        return w - rate * g / (sqrt(sum_of_squares) + eps), sum_of_squares


class RMSProp(Optimizer):
    """`r = rho*r + (1 - rho)*g²; w -= lr*g / (sqrt(r) + eps)` (Tieleman and Hinton, 2012).

    `centered` takes the square of the like mean of `g` from `r` (Graves, 2013). `bias_correction`
    divides both means by `1 - rho^t`, which tames the first steps. torch calls `rho` `alpha`; optax
    puts `eps` under the root by default.
    """

    limits: ClassVar = {"rho": _BELOW_ONE, "eps": _NOT_NEGATIVE, "momentum": _NOT_NEGATIVE}

    @staticmethod
    def rule(
        w: Any,
        g: Any,
        mean_square: Any,
        velocity: Any,
        mean: Any,
        *,
        t: Any,
        lr: float = 1e-2,
        rho: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        bias_correction: bool = False,
        centered: bool = False,
    ) -> Any:
        r = mean_square = rho * mean_square + (1 - rho) * g * g
        correction = 1 / (1 - rho**t) if bias_correction else 1.0
        if centered:
            mean = rho * mean + (1 - rho) * g
            r = maximum(r - correction * mean * mean, 0.0)  # rounding can take it below zero
        direction = g / ((sqrt(r) * sqrt(correction) if bias_correction else sqrt(r)) + eps)
        if momentum:
            direction = velocity = momentum * velocity + direction
        return w - lr * direction, mean_square, velocity, mean


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). The stored moments are the uncorrected ones.

        s = b1*s + (1 - b1)*g;  r = b2*r + (1 - b2)*g²
        w -= lr * (s / (1 - b1^t)) / (sqrt(r / (1 - b2^t)) + eps)

    `amsgrad` uses the largest `r` so far (Reddi et al., 2018).
    """

    limits: ClassVar = {"betas": _BELOW_ONE, "eps": _NOT_NEGATIVE}

    @staticmethod
    def rule(
        w: Any,
        g: Any,
        mean: Any,
        mean_square: Any,
        largest_mean_square: Any,
        *,
        t: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
    ) -> Any:
        b1, b2 = betas
        mean = b1 * mean + (1 - b1) * g
        r = mean_square = b2 * mean_square + (1 - b2) * g * g
        if amsgrad:
            r = largest_mean_square = maximum(largest_mean_square, mean_square)
        # The corrections are moved to where they cost nothing for each weight.
        correction = sqrt(1 - b2**t)
        rate = lr * correction / (1 - b1**t)
        w = w - rate * (mean / (sqrt(r) + eps * correction))
        return w, mean, mean_square, largest_mean_square


class AdamW(Adam):
    """Adam after `w *= 1 - lr*weight_decay` (Loshchilov and Hutter, 2019).

    The default `weight_decay` is 0.01; optax's is 0.0001.

    >>> import numpy as np
    >>> weights = np.ones(1)
    >>> _ = AdamW(weights, lr=0.1, weight_decay=0.5).step(np.ones(1))
    >>> weights.round(6)
    array([0.85])
    """

    decoupled = True
    defaults: ClassVar = {"weight_decay": 0.01}


class SparseAdam(Optimizer):
    """The rule of torch's `SparseAdam`: Adam, with `eps` added to the uncorrected `sqrt(r)`."""

    limits = Adam.limits

    @staticmethod
    def rule(
        w: Any,
        g: Any,
        mean: Any,
        mean_square: Any,
        *,
        t: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> Any:
        corrected = eps / sqrt(1 - betas[1] ** t)
        return Adam.rule(w, g, mean, mean_square, None, t=t, lr=lr, betas=betas, eps=corrected)[:3]
