"""`check`: chooses what to search, and turns problems into a failure."""

from agentfsm.machine.definition import Definition
from agentfsm.machine.run import RUN
from agentfsm.machine.step import STEP
from agentfsm.testing.contract import Contract
from agentfsm.testing.search import Report, search
from agentfsm.testing.spec import Spec, SpecSpace

BOUND = 100_000


class CheckFailed(AssertionError):
    """`check` found a problem. `report.problems` lists them all."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def check(target: Definition | Spec = RUN, *, bound: int = BOUND) -> Report:
    """Searches up to `bound` configurations for dead ends, rows never taken and broken invariants.

    Raises `CheckFailed`, which shows a shortest path to each. `RUN` and `STEP` are searched together, against the
    contract.
    """
    __tracebackhide__ = True
    if bound < 1:
        raise ValueError(f"bound is the most configurations to search, so it can't be {bound}.")
    if target is RUN or target is STEP:
        report = search(Contract(), bound)
    else:
        report = search(SpecSpace(target if isinstance(target, Spec) else Spec(target)), bound)
    if report.problems:
        raise CheckFailed(report)
    return report
