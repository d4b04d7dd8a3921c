"""What new runs get besides their arguments."""

from collections.abc import Callable
from contextvars import ContextVar

from attrs import frozen

from agentfsm.concurrency.clock import SYSTEM_CLOCK, Clock
from agentfsm.runtime.base.journal import Listener
from agentfsm.store.memory import default_store
from agentfsm.store.protocol import Store


@frozen(kw_only=True)
class Environment:
    """A host such as the test kit or the command sets this around code that makes its own `Run`."""

    clock: Clock = SYSTEM_CLOCK
    store: Store = default_store()
    observers: tuple[Listener, ...] = ()


ENVIRONMENT: ContextVar[Environment] = ContextVar("agentfsm.environment", default=Environment())  # noqa: B039
OBSERVERS: list[Listener] = []


def observe(observer: Listener) -> Callable[[], None]:
    """Tells `observer` about every run made from now on. Call the result to undo that."""
    OBSERVERS.append(observer)
    return lambda: OBSERVERS.remove(observer)
