"""What a random agent does and what befalls it, as data made from a seed. Times are in units of the run's grace."""

from itertools import count
from random import Random
from typing import NamedTuple


class Call(NamedTuple):
    number: int
    kind: str
    sync: bool = False
    shape: str = "value"
    pause: float = 0
    fault: str | None = None
    """It strikes only the first time that the function is called."""
    timeout: float | None = None
    retries: int = 0
    recovery: str | None = None
    approve: bool = False
    own_subject: bool = True
    on_error: str = "raise"
    patience: float | None = None
    """After this an async caller gives up by a timeout of its own, as a framework does, and calls again."""
    inner: tuple = ()


class Parallel(NamedTuple):
    branches: tuple


class Child(NamedTuple):
    sync: bool
    deadline: float | None
    max_turns: int | None
    on_error: str
    inner: tuple


class Cleanup(NamedTuple):
    sync: bool
    fault: str | None


class Stop(NamedTuple):
    how: str
    where: str
    moment: int
    """How many points of the agent's and the steps' code have been passed."""


class Plan(NamedTuple):
    nodes: tuple
    sync: bool = False
    stops: tuple = ()
    deadline: float = 3
    max_turns: int | None = None
    tool_calls: int | None = None
    sequel: str | None = None
    """How the same work is tried again if it has not completed."""


def plan_for(seed, *, depth=3, threaded=0.5, tangled=False):
    """Its nodes nest up to `depth`. `threaded` is the chance that it has sync code.

    A `tangled` plan has many more steps that time out around other steps and child runs.
    """
    return (_TangledPlanner if tangled else _Planner)(seed, depth, threaded).plan()


def _inside_a_write(node):
    """A read there is a plain call, so to call it again would repeat its writes on purpose."""
    if isinstance(node, Parallel):
        return Parallel(tuple(tuple(map(_inside_a_write, branch)) for branch in node.branches))
    if not isinstance(node, Call) or node.kind != "read":
        return node
    on_error = "ignore" if node.on_error == "again" else node.on_error
    return node._replace(on_error=on_error, patience=None, inner=tuple(map(_inside_a_write, node.inner)))


class _Planner(Random):
    def __init__(self, seed, depth, threaded):
        super().__init__(seed)
        self.numbers = count(1)
        self.trouble = self.choice([0.05, 0.2, 0.5])
        self.depth, self.threads = depth, self.maybe(threaded, 0.3, 1) or 0

    def maybe(self, chance, *values):
        return self.choice(values) if self.random() < chance else None

    def sync(self):
        return self.random() < self.threads

    def plan(self):
        nodes = self.nodes(0, most=5)
        moments = 4 * next(self.numbers)
        hows, wheres = ["cancel", "resumable cancel", "stop", "stop", "host"], ["here", "task", "thread"]
        stops = [Stop(self.choice(hows), self.choice(wheres), self.randrange(moments)) for _ in range(2)]
        return Plan(
            nodes,
            sync=self.sync(),
            stops=tuple(stops[: self.choice([0, 1, 1, 2])]),
            deadline=self.maybe(0.2, 0.3 * self.random()) or 3,
            max_turns=self.maybe(0.2, 1, 2),
            tool_calls=self.maybe(0.1, 1, 3),
            sequel=self.maybe(0.5, "resume", "next run"),
        )

    def nodes(self, depth, most=2):
        return tuple(self.node(depth) for _ in range(self.randint(1, most)))

    def node(self, depth):
        roll = self.random() if depth < self.depth else 1
        if roll < 0.2:
            return Parallel(tuple(self.nodes(depth + 1) for _ in range(self.randint(2, 3))))
        if roll < 0.3:
            limits = self.maybe(0.3, 0.2 * self.random()), self.maybe(0.2, 0, 1)
            return Child(self.sync(), *limits, self.on_error(), self.nodes(depth + 1))
        if roll < 0.4:
            return Cleanup(self.sync(), self.maybe(0.4, "error", "hang", "stubborn"))
        return self.call(depth)

    def on_error(self):
        return self.choice(["raise", "ignore", "again", "again", "again", "swallow"])

    def call(self, depth):
        kind = self.choice(["model", "read", "write", "write"])
        faults = ["error", "hang", "stubborn", *(["lost reply", "hung reply", "declined"] * (kind == "write"))]
        fault = self.maybe(self.trouble, *faults)
        call = Call(
            next(self.numbers),
            kind,
            sync=self.sync(),
            shape=self.maybe(0.3, "stream", "stream", "dropped stream", "manager", "awaitable") or "value",
            pause=self.maybe(0.4, 0.1 * self.random()) or 0,
            fault=fault,
            timeout=self.maybe(0.7 if fault else 0.2, 0.2 * self.random()),
            retries=self.choice([0, 1]) if kind == "read" else 0,
            on_error=self.on_error(),
            patience=self.maybe(0.1, 0.1 * self.random()),
            inner=self.nodes(depth + 1) if depth < self.depth and self.random() < 0.2 else (),
        )
        call = self.tangle(call, depth)
        if kind != "write":
            return call
        call = call._replace(inner=tuple(map(_inside_a_write, call.inner)))
        recovery = self.maybe(0.85, "lookup", "lookup", "broken lookup", "hung lookup", "idempotent", "compensate")
        return call._replace(recovery=recovery, approve=self.random() < 0.1, own_subject=self.random() < 0.7)

    def tangle(self, call, depth):
        return call


class _TangledPlanner(_Planner):
    def node(self, depth):
        if 0 < depth < self.depth and self.random() < 0.15:
            return Child(self.sync(), None, None, self.on_error(), self.nodes(depth + 1))
        return super().node(depth)

    def tangle(self, call, depth):
        if depth < self.depth and not call.inner and self.random() < 0.45:
            return call._replace(inner=self.nodes(depth + 1), timeout=0.25 * self.random())
        return call
