"""Which thread or event loop an attempt's code runs on. Methods are called under the run's lock.

Invariants:
- The agent and its sync cleanups run on a sync caller's own thread, unless the run says `thread="own"`.
- The threads that the user's code is moved to serve one root run, so no thread-local value passes to another.
"""

from agentfsm.concurrency.backends import THREAD, Backend, running_backend
from agentfsm.concurrency.interrupts import Interrupter
from agentfsm.concurrency.loops import CallerThread, LoopForOneTask, OwnLoop
from agentfsm.concurrency.threads import ThreadPool
from agentfsm.runtime.base.limits import ThreadChoice


class Places:
    caller: Backend = THREAD
    """The backend of whoever called `execute`."""
    interrupter: Interrupter | None = None
    """For the thread that called `execute`."""
    _caller_has_a_loop = False
    _agents_loop: Backend | None = None
    _spare_loop: OwnLoop | None = None
    _pool: ThreadPool | None = None
    _released = False

    def __init__(self, choice: ThreadChoice, parent: Places | None) -> None:
        self.choice: ThreadChoice = choice or (parent.choice if parent else None)
        self._root: Places = self if parent is None else parent._root

    def called_from(self, caller: Backend) -> None:
        """Called on the caller's thread, as the attempt starts."""
        self.caller, self.interrupter = caller, Interrupter()
        self._caller_has_a_loop = caller.is_loop or running_backend() is not None
        if caller.is_loop:
            self._agents_loop = caller

    def pool(self) -> ThreadPool:
        if self._root is not self:
            return self._root.pool()
        if self._pool is None:
            self._pool = ThreadPool()
            if self._released:
                self._pool.close()
        return self._pool

    def threads(self) -> Backend:
        return Backend(self.pool())

    def for_sync_agent(self) -> Backend:
        """Sync code would block an async caller's loop, so it stays with such a caller only if the run says so."""
        stays = self.choice == "caller" if self.caller.is_loop else self.choice != "own"
        return self.caller if stays and self.caller is not THREAD else self.threads()

    def for_async_agent(self) -> Backend:
        if self._agents_loop is None:
            lent = self.caller if self.choice != "own" and not self._caller_has_a_loop else None
            self._agents_loop = lent.loop() if isinstance(lent, CallerThread) else self.spare_loop()
        return self._agents_loop

    def loop(self) -> Backend:
        """Where async code runs that sync code has reached."""
        if self._agents_loop is None or (self._released and not self.caller.is_loop):
            return self.spare_loop()
        return self._agents_loop

    def loop_for(self, caller: Backend) -> Backend:
        """The same, for a caller that waits for the async code, and may be blocking the agent's loop meanwhile."""
        return caller if caller.is_loop else self.spare_loop() if caller.blocks_a_loop else self.loop()

    def spare_loop(self) -> Backend:
        if self._released:  # Nobody is left to release a lasting one.
            return LoopForOneTask().serve_in(self.pool())
        if self._spare_loop is None:
            self._spare_loop = OwnLoop().serve_in(self.pool())
        return self._spare_loop

    def caller_is_back(self) -> None:
        if self.interrupter is not None:
            self.interrupter.release()

    def release(self) -> None:
        """The attempt has ended."""
        self._released = True
        if self._spare_loop is not None:
            self._spare_loop.release()
        if self._pool is not None:
            self._pool.close()
