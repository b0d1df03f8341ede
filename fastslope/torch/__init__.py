"""The scheduler, Autopilot and the optimizers for PyTorch. Needs the `torch` extra."""

from fastslope._core.state import publish
from fastslope.torch._distributed import all_reduce
from fastslope.torch._optimizer import Optimizer
from fastslope.torch.autopilot import Autopilot
from fastslope.torch.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from fastslope.torch.scheduler import PlateauScheduler

AdaGrad, RMSProp = Adagrad, RMSprop  # as the core spells them

__all__ = [
    "SGD",
    "AdaGrad",
    "Adagrad",
    "Adam",
    "AdamW",
    "Autopilot",
    "Optimizer",
    "PlateauScheduler",
    "RMSProp",
    "RMSprop",
    "SparseAdam",
    "all_reduce",
]

publish(__name__, *(globals()[name] for name in __all__))
