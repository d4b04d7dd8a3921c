"""What an integration, a host or a test tool needs beyond the public names. docs/extension.md describes each."""

from agentfsm.concurrency.backends import THREAD, Backend, async_backend, drive, running_backend, sync_backend
from agentfsm.concurrency.clock import SYSTEM_CLOCK, Timer
from agentfsm.concurrency.lock import Signal
from agentfsm.concurrency.threads import in_thread
from agentfsm.machine.codec import dumps, from_data, is_pydantic, json_converter, to_data
from agentfsm.machine.effects import UNRESOLVED
from agentfsm.machine.signatures import signature_of
from agentfsm.machine.step import OPEN_STATUSES, StepKind
from agentfsm.runtime.api.callers import is_unguarded
from agentfsm.runtime.api.control import RunControl
from agentfsm.runtime.api.decorators import (
    ModelOptions,
    ReadOptions,
    WriteOptions,
    declaration_of,
    make_step,
    may_look_up,
)
from agentfsm.runtime.api.review import checked_store
from agentfsm.runtime.api.run import Limits
from agentfsm.runtime.api.serving import ToolCall, active_run, active_step, hearing
from agentfsm.runtime.api.supervisor import SHUTTING_DOWN
from agentfsm.runtime.base.environment import ENVIRONMENT, Environment
from agentfsm.runtime.base.errors import STOPPED_IN
from agentfsm.runtime.base.functions import function_name, is_async, yields
from agentfsm.runtime.base.limits import NO_USAGE
from agentfsm.runtime.base.limits import text as checked_text
from agentfsm.runtime.persistence.session import SUPERSEDED
from agentfsm.runtime.steps.arguments import context_object
from agentfsm.runtime.steps.source import is_stream
from agentfsm.runtime.steps.view import StepView
from agentfsm.runtime.writes.readable import digest
from agentfsm.store import operations
from agentfsm.store.protocol import StoredRun, StoreUnavailable, Transaction
from agentfsm.store.turns import Conflict

__all__ = [
    "ENVIRONMENT",
    "NO_USAGE",
    "OPEN_STATUSES",
    "SHUTTING_DOWN",
    "STOPPED_IN",
    "SUPERSEDED",
    "SYSTEM_CLOCK",
    "THREAD",
    "UNRESOLVED",
    "Backend",
    "Conflict",
    "Environment",
    "Limits",
    "ModelOptions",
    "ReadOptions",
    "RunControl",
    "Signal",
    "StepKind",
    "StepView",
    "StoreUnavailable",
    "StoredRun",
    "Timer",
    "ToolCall",
    "Transaction",
    "WriteOptions",
    "active_run",
    "active_step",
    "async_backend",
    "checked_store",
    "checked_text",
    "context_object",
    "declaration_of",
    "digest",
    "drive",
    "dumps",
    "from_data",
    "function_name",
    "hearing",
    "in_thread",
    "is_async",
    "is_pydantic",
    "is_stream",
    "is_unguarded",
    "json_converter",
    "make_step",
    "may_look_up",
    "operations",
    "running_backend",
    "signature_of",
    "sync_backend",
    "to_data",
    "yields",
]
