"""The stages of one call of a write, from the first look at the ledger until its result is stored.

Invariants:
- The ledger is asked before a person is, and again afterwards.
- `sending` is entered only by the check that stores the intent. The details in it were noted after the last wait.
- A write that gave no answer is reconciled before its caller hears of it, unless it is declared `"tell"`.

Who wins a race: a stop can close the call at any stage before `sending`. From then on only the write's own end does.
"""

from enum import StrEnum
from typing import Any, ClassVar

from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.engine import Machine


class WriteStage(StrEnum):
    CHECKING = "checking"
    WAITING = "waiting"
    SETTLING_EARLIER = "settling_earlier"
    NOTING_DETAILS = "noting_details"
    APPROVING = "approving"
    SENDING = "sending"
    RECONCILING = "reconciling"
    STORING = "storing"
    DONE = "done"


def lacks_details(write: WriteMachine) -> bool:
    """The write has `details=`, which have not been noted since it last waited."""
    return write.lacks_details


def lacks_approval(write: WriteMachine) -> bool:
    """The write needs an approval, and has not been given it."""
    return write.lacks_approval


def tells(write: WriteMachine) -> bool:
    """The write is declared `on_uncertain="tell"`, so it has no entry in the ledger."""
    return write.tells


_RUNTIME = Actor.RUNTIME
_UNSENT = ("checking", "waiting", "noting_details", "approving")

WRITE = Definition(
    name="write",
    states=WriteStage,
    initial="checking",
    final="done",
    groups={"unsent": _UNSENT},
    guards=[lacks_details, lacks_approval, tells],
    rows=[
        Row("wait", "checking", "waiting", by=_RUNTIME),
        Row("check_again", "waiting", "checking", by=_RUNTIME),
        Row("meet_doubt", "checking", "settling_earlier", by=_RUNTIME),
        Row("scope_free", "checking", "noting_details", guards="lacks_details", by=_RUNTIME),
        Row("scope_free", "checking", "approving", guards="lacks_approval", by=_RUNTIME),
        Row("scope_free", "checking", "sending", by=_RUNTIME, path="normal"),
        Row("noted", "noting_details", "checking", by=_RUNTIME),
        Row("approve", "approving", "checking", by=Actor.CALLER),
        Row("answered", "sending", "done", guards="tells", by=_RUNTIME),
        Row("answered", "sending", "storing", by=_RUNTIME, path="normal"),
        Row("unanswered", "sending", "done", guards="tells", by=_RUNTIME, path="stop"),
        Row("unanswered", "sending", "reconciling", by=_RUNTIME, path="stop"),
        Row("settled", "settling_earlier", "checking", by=_RUNTIME),
        Row("settled", "reconciling", "storing", by=_RUNTIME),
        Row("close", "storing", "done", by=_RUNTIME, path="normal"),
        Row("close", (*_UNSENT, "sending"), "done", by=_RUNTIME, path="stop"),
    ],
)


class WriteMachine(Machine):
    """`WRITE` with its facts."""

    __slots__ = ("_has_details", "lacks_approval", "lacks_details", "tells")
    state_type = WriteStage

    def __init__(self, *, has_details: bool, needs_approval: bool, tells: bool) -> None:
        Machine.__init__(self, WRITE)
        self._has_details = self.lacks_details = has_details
        self.lacks_approval = needs_approval
        self.tells = tells

    @property
    def is_ready(self) -> bool:
        """A free scope would lead to `sending`."""
        return not (self.lacks_details or self.lacks_approval)

    def _check_again(self) -> None:
        """What the details describe may have changed while the write waited."""
        self.lacks_details = self._has_details and self.last_trigger != "noted"
        self.lacks_approval = self.lacks_approval and self.last_trigger != "approve"

    entry_actions: ClassVar[dict[str, Any]] = {WriteStage.CHECKING: _check_again}

    def take(self, trigger: str, by: Actor = Actor.RUNTIME) -> bool:
        """Whether a row was taken."""
        return self.attempt(trigger, None, by) is not None
