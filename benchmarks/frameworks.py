"""Each framework alone, with its best settings, and guarded: the same faults, and the CPU time of a turn.

A file in `subjects/` gives TITLE, PACKAGES, BEST (the settings), `Alone`, `Guarded` and `scripted(turns,
**declarations)`, which is guarded if there are any, and may give `with_empty_hooks(turns)`. The two classes have the
shape of the adapters in tests/integrations, and `Alone` adds `cancel(task)`.
"""

import asyncio
import gc
import logging
import threading
import time
import uuid
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.metadata import version
from math import inf
from pathlib import Path
from statistics import median

import agentfsm as fsm
from agentfsm.testing.conformance.shop import FIND, READS, REFUND, Shop, until
from benchmarks.measure import compare, table
from examples.loopback import Call, Payments, ScriptedModel

GRACE = 1.0
BLOCKED_FOR = 3.0
"""How long a tool that won't stop goes on."""
PATIENCE = 10
"""How long a stop is waited for."""
TOOL_TIMEOUT = 0.5
TURNS = 10
REPEATS = 3


def subjects():
    names = sorted(path.stem for path in (Path(__file__).parent / "subjects").glob("[!_]*.py"))
    return [import_module(f"benchmarks.subjects.{name}") for name in names]


class Trial:
    """One conversation. The payment service ignores idempotency keys, and no tool has a lookup."""

    def __init__(self, subject, guarded, model, payments, tool_timeout):
        self.model, self.payments, self.shop = model, payments, Shop(payments, keys=False)
        self._guarded, self._id = guarded, uuid.uuid4().hex
        tools = list(self.shop.tools.values())
        if guarded:
            writes = {"refund": {"timeout": tool_timeout}}
            self.agent = subject.Guarded(model, tools, stream=False, reads=READS, writes=writes)
        else:
            self.agent = subject.Alone(model, tools, tool_timeout=tool_timeout)

    def start(self, prompt):
        """The turn's task, and how to stop it."""
        if not self._guarded:
            task = asyncio.create_task(self.agent.turn(prompt))
            return task, lambda: self.agent.cancel(task)
        run = fsm.Run(conversation=self._id, grace=GRACE)
        return asyncio.create_task(run.execute(self.agent.turn, prompt)), run.cancel

    async def say(self, prompt):
        """The answer, or the error."""
        return (await asyncio.gather(self.start(prompt)[0], return_exceptions=True))[0]

    async def stop_when(self, condition, script):
        """Seconds from the stop until the caller has control. A tool that blocks the loop delays the stop itself."""
        self.model.play(script)
        task, cancel = self.start("Refund order 42.")
        loop, asked = asyncio.get_running_loop(), []

        def press_stop():
            while not (condition() or task.done()):
                time.sleep(0.005)
            time.sleep(0.1)
            asked.append(time.monotonic())
            loop.call_soon_threadsafe(cancel)
            self.shop.released.wait(BLOCKED_FOR)
            self.shop.released.set()

        threading.Thread(target=press_stop, daemon=True).start()
        ending = asyncio.gather(task, return_exceptions=True)
        await asyncio.wait([ending], timeout=PATIENCE)
        await until(lambda: asked)
        return time.monotonic() - asked[0] if ending.done() else inf

    async def refunds_after(self, *prompts):
        """With a model that asks for the refund until it has seen one."""
        self.model.play(
            lambda history: "Done." if any("re_" in m.text for m in history if m.role == "tool") else REFUND
        )
        for prompt in prompts:
            if await self.say(prompt) == "Done.":
                break
        return len(self.payments.refunds)


@asynccontextmanager
async def trial(subject, guarded, tool_timeout=None):
    with ScriptedModel() as model, Payments() as payments:
        trial = Trial(subject, guarded, model, payments, tool_timeout)
        try:
            yield trial
        finally:
            trial.shop.released.set()
            await trial.agent.aclose()


async def lost_reply(subject, guarded):
    async with trial(subject, guarded) as t:
        t.payments.fail_next("lose_reply")
        return await t.refunds_after("Refund order 42.", "Try again.")


async def write_times_out(subject, guarded):
    async with trial(subject, guarded, TOOL_TIMEOUT) as t:
        t.payments.fail_next("hang_after_landing")
        asyncio.get_running_loop().call_later(BLOCKED_FOR, t.payments.release)
        return await t.refunds_after("Refund order 42.", "Try again.")


async def stop_in_a_write(subject, guarded):
    async with trial(subject, guarded) as t:
        t.payments.fail_next("hang_after_landing")
        await t.stop_when(lambda: t.payments.held.count, [REFUND])
        return await t.refunds_after("Try again.")


async def slow_read(subject, guarded):
    async with trial(subject, guarded) as t:
        t.payments.fail_next("hang", on="order")
        return await t.stop_when(lambda: t.payments.held.count, [FIND])


async def blocked_tool(subject, guarded, name="blocked"):
    async with trial(subject, guarded) as t:
        return await t.stop_when(t.shop.entered.is_set, [Call(name), "Done."])


async def swallowed_cancel(subject, guarded):
    return await blocked_tool(subject, guarded, "stubborn")


async def next_turn(subject, guarded):
    """After a stop in a parallel call, of which a refund has finished and a read hangs."""
    async with trial(subject, guarded) as t:
        t.payments.fail_next("hang", on="order")
        await t.stop_when(lambda: t.payments.held.count and t.payments.landed.count, [[REFUND, FIND]])
        t.model.play(["Hello."])
        if await t.say("Are you there?") != "Hello.":
            return "rejected" if t.model.rejected else "fails"
        kept = any("re_1" in message.text for message in t.model.requests[-1].history)
        return "valid" if kept else "valid, refund missing"


async def faults(subject, guarded):
    async def repeated(scenario):
        return [await scenario(subject, guarded) for _ in range(REPEATS)]

    def each(values):
        return " or ".join(sorted(set(map(str, values))))

    def shown(seconds):
        return f"over {PATIENCE}" if seconds == inf else f"{seconds:.2f}"

    return [
        *[each(await repeated(scenario)) for scenario in (lost_reply, write_times_out, stop_in_a_write)],
        *[shown(median(await repeated(scenario))) for scenario in (slow_read, blocked_tool, swallowed_cancel)],
        each(await repeated(next_turn)),
    ]


async def turn_seconds(subject, rounds=15):
    """CPU seconds of one turn of a scripted model in this process and a trivial tool."""

    def guarded(**declarations):
        agent = subject.scripted(TURNS, **declarations)
        return lambda: fsm.Run().execute(agent)

    contenders = {
        "alone": subject.scripted(TURNS),
        "hooks": getattr(subject, "with_empty_hooks", subject.scripted)(TURNS),
        "read": guarded(reads={"tool"}),
        "write": guarded(writes={"tool"}),
    }
    for work in contenders.values():
        await work()
    gc.freeze()
    return {name: seconds / TURNS for name, seconds in (await compare(contenders, rounds)).items()}


def _title(subject):
    return f"{subject.TITLE} {', '.join(map(version, subject.PACKAGES))}"


def print_overhead():
    rows = []
    for subject in subjects():
        times = asyncio.run(turn_seconds(subject))
        guarded = (f"{times[kind] * 1e6:.0f} ({times[kind] / times['hooks'] - 1:+.0%})" for kind in ("read", "write"))
        rows.append((_title(subject), f"{times['alone'] * 1e6:.0f}", f"{times['hooks'] * 1e6:.0f}", *guarded))
    table(("µs a turn", "alone", "with hooks that do nothing", "guarded, a read", "guarded, a write"), rows)


def print_faults():
    logging.disable()  # The frameworks log each fault that is put to them.
    refunds = ("refunds: reply lost", "refunds: timed out", "refunds: stopped")
    seconds = ("s: slow read", "s: blocked thread", "s: cancel swallowed")
    rows = [
        ("guarded" if guarded else f"{_title(subject)} alone", *asyncio.run(faults(subject, guarded)))
        for subject in subjects()
        for guarded in (False, True)
    ]
    table(("", *refunds, *seconds, "next turn"), rows)
    print("\n".join(f"- {subject.TITLE} alone: {subject.BEST}" for subject in subjects()), end="\n\n")


def main():
    print_overhead()
    print_faults()
