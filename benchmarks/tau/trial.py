"""One episode with at most one fault, played by a scripted model and a user who asks again until there is an answer."""

import asyncio
from contextvars import ContextVar

import agentfsm as fsm
from agentfsm.testing import Recording
from agentfsm.testing.faults import as_left_by_a_crash
from benchmarks.tau.airline import SERVICE, WRITES, Service

FAULTS = ("lost request", "lost reply", "Stop", "crash")
MAX_TURNS = 100
GRACE = 0.1
"""A stopped write is given part of this to answer, which here it never does."""
TRIES = 4
_TRIAL = ContextVar("TRIAL")


def scripted_reply(messages):
    """The model of every agent. It takes OpenAI's messages."""
    return _TRIAL.get().reply(messages)


class Episode:
    """What the recorded calls do with no agent and no fault."""

    def __init__(self, checkout, messages):
        self.checkout, self.messages = checkout, messages
        self.service = Service(checkout)
        for call in Recording(messages).calls:
            self.service.carry_out(call.name, call.arguments)
        self.writes = sum(name in WRITES for name, *_ in self.service.log)


class FaultyService(Service):
    """The fault strikes one write, counted from 0. A Stop or a crash comes after it has landed, before its reply."""

    def __init__(self, checkout, fault, write):
        super().__init__(checkout)
        self._fault, self._writes_to_go = fault, write
        self.held = asyncio.Event()
        self.lost_answer = None
        """What the service did with the struck write, if that changed the database."""

    async def request(self, name, arguments):
        struck = name in WRITES and self._writes_to_go == 0
        self._writes_to_go -= name in WRITES
        if not struck or self._fault is None:
            return self.carry_out(name, arguments)
        if self._fault != "lost request":
            effects, answer = self.effects.total(), self.carry_out(name, arguments)
            self.lost_answer = answer if self.effects.total() > effects else None
        if self._fault in ("Stop", "crash"):
            self.held.set()
            await asyncio.Future()
        raise ConnectionResetError("The connection was lost.")


class Trial:
    def __init__(self, episode, chat, guarded, fault=None, write=0):
        self.episode, self.fault, self.write = episode, fault, write
        self.service = FaultyService(episode.checkout, fault, write)
        self.verdicts = 0
        self.errors = []
        self.finished = False
        self.seen = []
        """The history that the model was last given."""
        self._chat = chat
        self._store = fsm.open_store(":memory:") if guarded else None
        self._recording = Recording(episode.messages, done=self._has_the_services_answer)

    def reply(self, messages):
        self.seen = list(messages)
        return self._recording.reply(messages)

    def _has_the_services_answer(self, call, result):
        """The model is content with whatever the service said to the call."""
        return (call.name, call.arguments, result) in self.service.log

    async def play(self):
        SERVICE.set(self.service)
        _TRIAL.set(self)
        for prompt in self._recording.prompts:
            for said in (prompt, *["Please try again."] * TRIES):
                if await self._turn(said, self._store and fsm.Run(conversation="chat", **self._limits())):
                    break
            else:
                return
        self.finished = True

    def _limits(self):
        return {"store": self._store, "max_turns": MAX_TURNS, "grace": GRACE}

    async def _turn(self, prompt, run):
        """Whether the user got an answer."""
        saved = await self._chat.save()
        task = asyncio.create_task(run.execute(self._chat.turn, prompt) if run else self._chat.turn(prompt))
        held = asyncio.create_task(self.service.held.wait())
        await asyncio.wait([task, held], return_when=asyncio.FIRST_COMPLETED)
        held.cancel()
        struck = self.service.held.is_set()
        self.service.held.clear()
        crashed = struck and self.fault == "crash"
        if crashed and run:
            self._store = as_left_by_a_crash(self._store)
        if struck:
            (run or task).cancel()
        (ending,) = await asyncio.gather(task, return_exceptions=True)
        if struck and (unwinding := asyncio.all_tasks() - {asyncio.current_task()}):
            await asyncio.wait(unwinding, timeout=5)  # On a busy machine the turn can outlast so short a grace.
        if crashed:
            await self._chat.restore(saved)
            return await self._turn(prompt, run and fsm.Run.resume(run.id, **self._limits()))
        if isinstance(ending, fsm.EffectUncertain) and self.errors:  # Asking again has not helped.
            self._ask_a_person()
        if isinstance(ending, BaseException):
            self.errors.append(ending)
        return not isinstance(ending, BaseException)

    def _ask_a_person(self):
        for effect in fsm.uncertain(self._store):
            answer = self.service.lost_answer
            fsm.resolve(effect.idempotency_key, fsm.Applied(answer) if answer else fsm.NotApplied(), self._store)
            self.verdicts += 1

    def findings(self):
        expected = self.episode.service
        return {
            "duplicates": (self.service.effects - expected.effects).total(),
            "drops": (expected.effects - self.service.effects).total(),
            "wrong databases": int(self.service.changes() != expected.changes()),
            "unfinished": int(not self.finished),
            "person needed": int(self.verdicts > 0),
        }

    def transcript(self):
        """All that the service, the model and the user could tell apart."""
        seen = Recording([*self.seen, {"role": "assistant", "content": "."}])
        results = [(call.name, call.arguments, call.result) for call in seen.calls]
        return self.service.log, results, seen.prompts, [type(error) for error in self.errors]
