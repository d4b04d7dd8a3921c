"""Until something goes wrong, guarding changes nothing: random agents do the same guarded as alone.

The agents stay clear of the two exceptions that a lone run can meet. Parallel branches never make the very same call,
though they may differ in nothing but `self`, a closure, a file or a context variable. And where a model call can begin
while a sync write is open on another thread, that write has arguments of its own and no subject.
"""

import io
import random
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial, wraps

import anyio

import agentfsm as fsm
from tests.promises.kit import ALONE, GUARDED, for_each_seed, result_of, without_loop

USER = ContextVar("user", default="nobody")
TENANT = ContextVar("tenant")
WAYS = ["argument", "subject", "dict", "method", "closure", "partial", "context_object", "file", "variable"]


def random_plan(rng):
    """A list of moves. Each is the name of a method of `Agent`, and its arguments."""
    ways, models_in_branches = rng.sample(WAYS, 2), rng.random() < 0.5

    def moves(depth, sync, in_branch):
        return [move(depth, sync, in_branch) for _ in range(rng.randint(1, 4) + 2 * (depth == 0))]

    def move(depth, sync, in_branch):
        kinds = ["write"] * 4 + ["look", "log_in"]
        kinds += ["think", "think", "stream"] * (models_in_branches or not in_branch)
        kinds += ["fan_out", "fan_out", "child", "tool", "thread"] * (depth < 2)
        match kind := rng.choice(kinds):
            case "write" if sync and in_branch and models_in_branches:
                return kind, rng.choice([way for way in WAYS if way != "subject"]), rng.randrange(10, 10**9)
            case "write":
                return kind, rng.choice(ways), rng.choice([1, 1, 1, 2, -1])
            case "fan_out":
                shared = moves(depth + 1, sync, True)
                alike = not models_in_branches and rng.random() < 0.5
                return kind, [shared if alike else moves(depth + 1, sync, True) for _ in range(rng.randint(2, 4))]
            case "child":
                return kind, moves(depth + 1, sync, in_branch)
            case "tool":
                return kind, rng.choice(["read", "write"]), moves(depth + 1, sync, in_branch)
            case "thread":
                return kind, moves(depth + 1, True, in_branch)
        return kind, rng.choice(["ann", "bob"])

    sync = rng.random() < 0.4
    return sync, moves(0, sync, False)


class Declined(Exception):
    pass


@dataclass
class Context:
    customer: str


class Tools:
    """One set of steps, all sync or all async. The writes differ in how they learn who the customer is."""

    def __init__(self, guard, sync, landed):
        self.guard, self.sync = guard, sync
        write = partial(self.step, "write", not_applied=Declined)

        def pay(customer, cents):
            if cents < 0:
                raise Declined(customer)
            landed.append(receipt := f"{USER.get()} paid {customer} {cents}")
            return receipt

        @dataclass
        class Account:
            customer: str
            send = write(lambda self, cents: pay(self.customer, cents), name="method")

        plain = write(pay, name="argument")
        about = write(pay, name="subject", subject=lambda cents: cents)
        keyed = write(lambda body: pay(body["key"], body["cents"]), name="dict")
        given = write(lambda ctx, cents: pay(ctx.customer, cents), name="context_object")
        upload = write(lambda file, cents: pay(file.read(), cents), name="file")
        implied = write(lambda cents: pay(TENANT.get(), cents), name="variable")

        async def for_tenant(customer, cents):
            with_tenant = TENANT.set(customer)
            try:
                return await result_of(implied(cents))
            finally:
                TENANT.reset(with_tenant)

        self.pay = {
            "argument": plain,
            "subject": about,
            "dict": lambda customer, cents: keyed({"key": customer, "cents": cents}),
            "method": lambda customer, cents: Account(customer).send(cents),
            "closure": lambda customer, cents: write(lambda cents: pay(customer, cents), name="closure")(cents),
            "partial": lambda customer, cents: write(partial(pay, customer), name="partial")(cents),
            "context_object": lambda customer, cents: given(Context(customer), cents),
            "file": lambda customer, cents: upload(io.StringIO(customer), cents),
            "variable": for_tenant,
        }
        self.think = self.step("model", str.upper, name="think")
        self.look = self.step("read", lambda name: ({"ann": USER.get()}[name], threading.get_ident()), name="look")
        self.log_in = self.step("read", lambda name: USER.set(name) and None, name="log_in")

    def step(self, kind, function, **options):
        """It takes a moment, so that parallel steps overlap in many orders."""

        @wraps(function)
        def blocking(*args):
            time.sleep(random.random() / 2000)
            return function(*args)

        @wraps(function)
        async def waiting(*args):
            await anyio.sleep(random.random() / 2000)
            return function(*args)

        return getattr(self.guard, kind)(blocking if self.sync else waiting, **options)


@dataclass
class Agent:
    """Plays a plan for one customer. Each branch of a fan-out has another."""

    toolsets: dict
    sync: bool
    customer: str = "c"

    @property
    def tools(self):
        return self.toolsets[self.sync]

    def function(self, moves):
        async def agent(customer=None):
            return await self.play(moves)

        return (lambda customer=None: without_loop(agent())) if self.sync else agent

    async def play(self, moves):
        results = []
        for name, *args in moves:
            try:
                results.append(await result_of(getattr(self, name)(*args)))
            except (Declined, KeyError) as error:
                results.append(repr(error))
        return results

    def write(self, way, cents):
        return self.tools.pay[way](self.customer, cents)

    def think(self, prompt):
        return self.tools.think(prompt)

    def log_in(self, name):
        return self.tools.log_in(name)

    async def look(self, name):
        user, thread = await result_of(self.tools.look(name))
        return user, thread == threading.get_ident()

    async def stream(self, prompt):
        def letters():
            yield from prompt

        async def letters_later():
            for letter in prompt:
                yield letter

        model = self.tools.guard.model
        return list(model(letters)()) if self.sync else [letter async for letter in model(letters_later)()]

    def tool(self, kind, moves):
        step = getattr(self.tools.guard, kind)(self.function(moves), name=f"outer_{kind}")
        return step(f"{self.customer} {id(moves)}")

    async def child(self, moves):
        user, agent = USER.get(), self.function(moves)
        if self.tools.guard is GUARDED:
            run = fsm.Run(max_turns=None)
            agent = partial(run.execute_sync if self.sync else run.execute, agent)
        results = await result_of(agent())
        USER.set(user)  # Only a step's variables are promised to its caller.
        return results

    async def thread(self, moves):
        if self.sync:
            return await self.fan_out([moves])
        return await anyio.to_thread.run_sync(Agent(self.toolsets, True, self.customer).function(moves))

    async def fan_out(self, branches):
        agents = [Agent(self.toolsets, self.sync, f"{self.customer}{n}").function(b) for n, b in enumerate(branches)]
        if self.sync:
            with ThreadPoolExecutor(len(agents)) as pool:
                return [future.result() for future in [pool.submit(copy_context().run, agent) for agent in agents]]
        results = {}

        async def branch(agent):
            results[agent] = await agent()

        async with anyio.create_task_group() as group:
            for agent in agents:
                group.start_soon(branch, agent)
        return [results[agent] for agent in agents]


def two_turns(guard, seed, store):
    """What the agent returns and what lands, when a conversation asks for the same thing twice."""
    rng, landed, results, conversation = random.Random(seed), [], [], uuid.uuid4().hex
    sync, moves = random_plan(rng)
    agent = Agent({kind: Tools(guard, kind, landed) for kind in (True, False)}, sync).function(moves)
    for _ in range(2):
        run = fsm.Run(conversation=conversation, store=store, max_turns=None)
        backend = rng.choice(["asyncio", "trio", None])
        if guard is ALONE:
            turn = agent if sync else partial(anyio.run, agent)
        else:
            turn = (
                partial(anyio.run, run.execute, agent, backend=backend) if backend else partial(run.execute_sync, agent)
            )
        results.append(copy_context().run(turn))
    return results, Counter(landed)


def test_random_agents_do_the_same_guarded_as_alone(store):
    def check(seed):
        assert two_turns(GUARDED, seed, store) == two_turns(ALONE, seed, store)

    for_each_seed(check, default=60)
