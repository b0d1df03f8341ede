"""Variance reduction, whose step takes two gradients."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fastslope._compile.trace import Symbol
from fastslope._core import checks
from fastslope._core.atomic import uninterrupted
from fastslope._core.state import Field, value
from fastslope._fused.layout import working
from fastslope._fused.operands import ARGUMENT, Element, Given
from fastslope._fused.plan import Plan, Sweep
from fastslope._fused.runner import Runner
from fastslope._optim.optimizer import Optimizer


class SVRG(Optimizer):
    """`w -= lr*(grad - anchor_grad + full_grad)` (Johnson and Zhang, 2013).

    `grad` and `anchor_grad` are one batch's gradients at the weights and at `anchor_weights`.
    Their noise cancels near the optimum, so a constant rate converges. Clipping and weight decay
    act on the sum. The anchor keeps its precision whatever `state_dtype` says.

    >>> import numpy as np
    >>> weights = np.array([4.0])
    >>> optimizer = SVRG(weights, lr=0.5)
    >>> optimizer.anchor(weights - 2)  # the full gradient of (w - 2)²/2
    >>> _ = optimizer.step(weights - 7, optimizer.anchor_weights - 7)  # a noisy batch
    >>> weights
    array([3.])
    """

    _inputs = ("grad", "anchor_grad")
    _needs_anchor = True
    _saved: ClassVar[Mapping[str, Field]] = {
        **Optimizer._saved,
        "anchored": value("_ready", checks.flag),
    }

    @staticmethod
    def rule(w: Any, g: Any, *, lr: float = 1e-3) -> Any:
        return w - lr * g

    @uninterrupted
    def anchor(self, full_grad: Any, *, grad_scale: Any = 1.0) -> None:
        """Records the weights, and their gradient over all the data times `grad_scale`."""
        given = self._structure.items("full_grad", full_grad)
        scale = checks.real("grad_scale", grad_scale)
        with self._true_weights() as weights:
            runners = self._stepper.runners
            if "anchor" not in runners:
                runners["anchor"] = Runner(
                    weights.layout,
                    self._operands(),
                    ["full_grad"],
                    _anchor_plans,
                    weights=weights,
                    optional=not self._single,
                )
            runners["anchor"].run(given, scale)
            first, self._ready = not self._ready, True
            # No step has been possible since these, and a rollback must be able to go on.
            for snapshot in list(self._early_snapshots) if first else ():
                snapshot.capture()

    @property
    def anchor_weights(self) -> Any:
        """The weights at the last `anchor`, as views that the next one overwrites."""
        self._require_anchor()
        pairs = zip(self._buffers["anchor"].bits, self._weights.views, strict=True)
        return self._structure.pack([bits.view(weight.dtype) for bits, weight in pairs])

    def step(  # type: ignore[override]
        self, grad: Any, anchor_grad: Any, *, grad_scale: Any = 1.0, zero_grad: bool = False
    ) -> Any:
        """As `Optimizer.step`; `grad_scale` and `zero_grad` act on both gradients."""
        self._require_anchor()
        items = self._structure.items
        return self._step(
            items("grad", grad) + items("anchor_grad", anchor_grad), grad_scale, zero_grad
        )

    def _require_anchor(self) -> None:
        if not self._ready:
            raise RuntimeError("SVRG has no anchor yet: call anchor(full_grad) first")

    @staticmethod
    def _gradient(dtype: str, scale: Symbol, *inputs: Element) -> Any:
        return (inputs[0] - inputs[1]) * scale + Element("anchor_full_grad", working(dtype))

    def _buffer_names(self, moments: set[str]) -> list[str]:
        return [*super()._buffer_names(moments), "anchor", "anchor_full_grad"]

    def _dtypes_of(self, buffer: str) -> list[str]:
        dtypes = self._weights.layout.dtypes
        anchor = {"anchor": dtypes, "anchor_full_grad": list(map(working, dtypes))}
        return anchor.get(buffer) or super()._dtypes_of(buffer)


def _anchor_plans(dtype: str, grad_dtype: str) -> list[Plan]:
    real, given = working(dtype), Given("full_grad")
    copy, full = (
        (Element("anchor", dtype), Element("weights", dtype)),
        Element("anchor_full_grad", real),
    )
    recorded = Sweep(given, real, [copy, (full, Element("full_grad", grad_dtype) * ARGUMENT)])
    return [Plan([recorded, Sweep(~given, real, [copy, (full, 0.0)])])]
