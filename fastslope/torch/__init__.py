"""The scheduler, Autopilot and the optimizers for PyTorch. Needs the `torch` extra."""

from fastslope._core.state import publish
from fastslope.torch._distributed import all_reduce
from fastslope.torch.autopilot import Autopilot
from fastslope.torch.optimizers import SGD, AdaGrad, Adam, AdamW, Optimizer, RMSProp
from fastslope.torch.scheduler import PlateauScheduler

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Autopilot",
    "Optimizer",
    "PlateauScheduler",
    "RMSProp",
    "all_reduce",
]

publish(__name__, *(globals()[name] for name in __all__))
