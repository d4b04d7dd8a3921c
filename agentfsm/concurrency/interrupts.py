"""Reaches sync code that is blocked on another thread: by hanging up its socket, or by raising in it as Ctrl-C would.

Invariants:
- An exception is raised only in the user's code, inside the call that it is meant for. It never lands in our own
  bookkeeping, where it could leave a lock held or a row half taken.
- No signal that the application handles is used.

These functions run on the clock's thread. The thread that they look at may move on meanwhile, so they look again after
setting an exception, and take it back if that thread is no longer where it was.
"""

import dis
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

from agentfsm.concurrency.clock import SYSTEM_CLOCK

_BOOKKEEPING = ("agentfsm.runtime.", "agentfsm.store.", "agentfsm.concurrency.", "agentfsm.machine.")
_SOCKET_WAITS = frozenset(("recv", "recv_into", "read", "send", "sendall", "write", "connect", "do_handshake"))
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_LOOKS = 4
"""How often in a row a call is found running before it counts as holding its thread."""
_TIME_TO_UNWIND = 0.2
"""Seconds between two forced exceptions on one thread, in which its `finally` blocks can run."""

_interruptible: set[CodeType] = set()


def interruptible[F: Callable[..., Any]](function: F) -> F:
    """Marks a function of ours that only calls the user's code or waits, so an exception may pass through it."""
    _interruptible.add(function.__code__)
    return function


class Call:
    """A call of the user's code on one thread. `maker` makes it, from a frame that keeps this object in a variable."""

    __slots__ = ("_maker", "is_open", "thread")

    def __init__(self, maker: CodeType) -> None:
        self._maker = maker
        self.is_open = True
        self.thread = threading.get_ident()

    def is_at(self, top: FrameType | None) -> bool:
        """Whether a stack is inside this call, with no bookkeeping of ours above the frame that made the call."""
        while top is not None and not _is_bookkeeping(top):
            top = top.f_back
        if top is None or top.f_code is not self._maker:
            return False
        return self.is_open and any(variable is self for variable in list(top.f_locals.values()))

    def top_frame(self) -> FrameType | None:
        top = sys._current_frames().get(self.thread)
        return top if self.is_at(top) else None


def _is_bookkeeping(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_BOOKKEEPING) and frame.f_code not in _interruptible


def hang_up(call: Call, error: type[BaseException], *, also_asleep: bool = False) -> None:
    """As soon as the call waits on a socket, shuts that socket and raises `error` there, so no client retries.

    With `also_asleep`, the error is raised too where the call sleeps, as a client does before a retry.
    """

    def tried() -> bool:
        if (top := call.top_frame()) is None:
            return False
        waiting = _sockets_waited_on(top) or (also_asleep and _is_asleep(top))
        return bool(waiting) and _raise_in(call, top, error)

    _keep_trying(call, tried)


class Interrupter:
    """The last resort for one thread that must be given back to its owner. Make it on that thread."""

    __slots__ = ("_is_needed", "_last_raised", "thread")

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._last_raised = 0.0
        self._is_needed = True
        if _main.number is None and threading.current_thread() is threading.main_thread():
            _main.install()

    def release(self) -> None:
        """The thread's owner has it back. What was abandoned on its event loop is left in peace from now on."""
        self._is_needed = False

    def force(self, call: Call, error: type[BaseException]) -> None:
        """Raises `error` in the call while it holds the thread. A task that is only taking its turn doesn't."""
        looks_in_a_row = 0

        def tried() -> bool:
            nonlocal looks_in_a_row
            top, now = call.top_frame(), SYSTEM_CLOCK.now()
            looks_in_a_row = 0 if top is None else looks_in_a_row + 1
            if top is not None and looks_in_a_row >= _LOOKS and now - self._last_raised >= _TIME_TO_UNWIND:
                self._last_raised = now
                if not _main.raise_in(call, error):
                    _raise_in(call, top, error)
            return False

        _keep_trying(call, lambda: not self._is_needed or tried())


class _MainThread:
    """Only a signal wakes a thread from `time.sleep` or a lock, and only the main thread runs a signal's handler."""

    number: int | None = None
    _pending: tuple[Call, type[BaseException]] | None = None

    def install(self) -> None:
        highest = getattr(signal, "SIGRTMAX", None)
        unused = [signal.SIGURG] if highest is None and hasattr(signal, "SIGURG") else []
        for number in unused if highest is None else range(highest - 3, highest - 11, -1):
            if signal.getsignal(number) is signal.SIG_DFL:
                with suppress(ValueError):  # This is not the main interpreter.
                    signal.signal(number, self._handle)
                    self.number = number
                return

    def raise_in(self, call: Call, error: type[BaseException]) -> bool:
        if self.number is None or call.thread != threading.main_thread().ident:
            return False
        if signal.getsignal(self.number) != self._handle:  # The application has taken the signal since.
            self.number = None
            return False
        self._pending = call, error
        signal.pthread_kill(call.thread, self.number)
        return True

    def _handle(self, number: int, top: FrameType | None) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and pending[0].is_at(top):
            raise pending[1]


_main = _MainThread()


def _keep_trying(call: Call, tried: Callable[[], bool], pause: float = 0.0) -> None:
    def again() -> None:
        if call.is_open and not tried():
            _keep_trying(call, tried, min(max(1.2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE))

    SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + pause, again)


def _raise_in(call: Call, top: FrameType, error: type[BaseException]) -> bool:
    """The thread gets the error when it next runs Python code. Shutting its socket makes that happen now."""
    import ctypes  # Before the first look: the thread would move on during the import.

    set_exception = partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(call.thread))
    sockets = _sockets_waited_on(top)
    if call.top_frame() is not top:
        return False
    set_exception(ctypes.py_object(error))
    if call.top_frame() is not top:
        set_exception(None)
        return False
    for each in sockets:
        # The base class's method, since a TLS socket's would change its state under the reader.
        with suppress(OSError):
            sys.modules["socket"].socket.shutdown(each, sys.modules["socket"].SHUT_RDWR)
    return True


def _sockets_waited_on(top: FrameType) -> list[Any]:
    """The sockets among the variables of a frame that calls a blocking socket method, and among their attributes."""
    if "socket" not in sys.modules or _SOCKET_WAITS.isdisjoint(top.f_code.co_names):
        return []
    variables = top.f_locals
    nearby = [*variables.values(), *getattr(variables.get("self"), "__dict__", {}).values()]
    return [each for each in nearby if issubclass(type(each), sys.modules["socket"].socket)]


def _is_asleep(top: FrameType) -> bool:
    """Whether the line that the frame is on names `sleep`."""
    line, code = top.f_lineno, top.f_code
    sleeps = (each for each in dis.get_instructions(code) if each.argval == "sleep")
    return "sleep" in code.co_names and any(each.positions and each.positions.lineno == line for each in sleeps)
