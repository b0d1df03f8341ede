"""The CUDA programs that an update would build, with no device."""

from unittest import mock

from fastslope._fused.cpu import update as cpu
from fastslope._fused.cuda.update import program


def programs_of(work, large):
    """Calls `work`, whose updates of NumPy arrays are printed as CUDA and not run.

    They are those for arrays of many blocks if `large`.
    """
    programs = []

    class Recorded:
        def __init__(self, table, plans, totals):
            for plan, rows in plans:
                programs.append(program(plan, table, len(rows), large and not plan.sums))

        def run(self, argument, source):
            pass

    with mock.patch.object(cpu, "Launch", Recorded):
        work()
    return programs
