"""An AI agent's run as an explicit finite state machine."""

from agentfsm.machine.definition import Definition, Row
from agentfsm.machine.effects import EFFECT, Applied, Effect, NotApplied
from agentfsm.machine.engine import Machine, TransitionRefused
from agentfsm.machine.offer import Offer
from agentfsm.machine.questions import QUESTION, Question, QuestionStatus
from agentfsm.machine.records import Outcome, Record, StepRecord, Usage
from agentfsm.machine.run import RUN, RunMachine, RunState
from agentfsm.machine.shutdown import SHUTDOWN
from agentfsm.machine.step import STEP, EffectStatus, StepStatus
from agentfsm.machine.validation import InvalidDefinition
from agentfsm.machine.write import WRITE
from agentfsm.runtime.api.callers import unguarded
from agentfsm.runtime.api.context import current_run, current_step
from agentfsm.runtime.api.decorators import model, read, write
from agentfsm.runtime.api.observers import Observer
from agentfsm.runtime.api.processes import run_process, run_process_sync
from agentfsm.runtime.api.questions import answer, pause, questions
from agentfsm.runtime.api.reconcile import reconcile, reconcile_sync
from agentfsm.runtime.api.review import cancel, resolve, uncertain
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.api.supervisor import Supervisor, SupervisorClosed
from agentfsm.runtime.base.environment import observe
from agentfsm.runtime.base.errors import (
    AlreadyApplied,
    BudgetExceeded,
    EffectUncertain,
    MaxTurnsExceeded,
    MayHaveHappened,
    NoActiveRun,
    NotApproved,
    Refused,
    RunCancelled,
    RunPaused,
    RunStopped,
    RunTimedOut,
    StepError,
    StepTimedOut,
    ToolNotAllowed,
    UncountedUsage,
)
from agentfsm.runtime.base.limits import Budget
from agentfsm.store import open_store
from agentfsm.store.operations import CannotResolve, NotResumable, RunExists
from agentfsm.store.protocol import Store, StoreError
from agentfsm.store.turns import ConversationBusy

__all__ = [
    "EFFECT",
    "QUESTION",
    "RUN",
    "SHUTDOWN",
    "STEP",
    "WRITE",
    "AlreadyApplied",
    "Applied",
    "Budget",
    "BudgetExceeded",
    "CannotResolve",
    "ConversationBusy",
    "Definition",
    "Effect",
    "EffectStatus",
    "EffectUncertain",
    "InvalidDefinition",
    "Machine",
    "MaxTurnsExceeded",
    "MayHaveHappened",
    "NoActiveRun",
    "NotApplied",
    "NotApproved",
    "NotResumable",
    "Observer",
    "Offer",
    "Outcome",
    "Question",
    "QuestionStatus",
    "Record",
    "Refused",
    "Row",
    "Run",
    "RunCancelled",
    "RunExists",
    "RunMachine",
    "RunPaused",
    "RunState",
    "RunStopped",
    "RunTimedOut",
    "StepError",
    "StepRecord",
    "StepStatus",
    "StepTimedOut",
    "Store",
    "StoreError",
    "Supervisor",
    "SupervisorClosed",
    "ToolNotAllowed",
    "TransitionRefused",
    "UncountedUsage",
    "Usage",
    "answer",
    "cancel",
    "current_run",
    "current_step",
    "model",
    "observe",
    "open_store",
    "pause",
    "questions",
    "read",
    "reconcile",
    "reconcile_sync",
    "resolve",
    "run_process",
    "run_process_sync",
    "uncertain",
    "unguarded",
    "write",
]
