"""τ-bench's airline, from a checkout: its episodes, its service, and how a user would declare its tools."""

import inspect
import json
import sys
from collections import Counter
from contextvars import ContextVar
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from types import ModuleType

import agentfsm as fsm

EPISODES = "historical_trajectories/gpt-4o-airline.json"
SERVICE = ContextVar("SERVICE")
"""The service of the trial under way, so that one agent can serve every trial."""


class Checkout:
    def __init__(self, path: Path):
        if not (path / EPISODES).is_file():
            sys.exit(f"{path} has no {EPISODES}. Give the path of a checkout of github.com/sierra-research/tau-bench.")
        for name in ("tau_bench", "tau_bench.envs", "tau_bench.envs.airline"):  # Their own __init__ needs LiteLLM.
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(path.joinpath(*name.split(".")))]
        tools = import_module("tau_bench.envs.airline.tools").ALL_TOOLS
        self.tools = {tool.get_info()["function"]["name"]: tool for tool in tools}
        self.database = import_module("tau_bench.envs.airline.data").load_data()
        self.episodes = [episode["traj"] for episode in json.loads((path / EPISODES).read_bytes())]

    def functions(self):
        return [_function(name, tool) for name, tool in self.tools.items()]


def _function(name, tool):
    """The tool as an agent's function: async, and without the `data` parameter."""

    async def function(*args, **kwargs):
        return await SERVICE.get().request(name, function.__signature__.bind(*args, **kwargs).arguments)

    _, *parameters = inspect.signature(tool.invoke).parameters.values()
    function.__name__ = function.__qualname__ = name
    function.__doc__ = tool.get_info()["function"]["description"]
    function.__signature__ = inspect.Signature(parameters, return_annotation=str)
    function.__annotations__ = {**{parameter.name: parameter.annotation for parameter in parameters}, "return": str}
    return function


class Table(dict):
    """Copies a row when it is first used, since copying the whole database would cost more than a trial."""

    def __init__(self, original):
        self._original = original

    def __contains__(self, key):
        return super().__contains__(key) or key in self._original

    def __missing__(self, key):
        return self.setdefault(key, deepcopy(self._original[key]))

    def changes(self):
        return {key: deepcopy(row) for key, row in self.items() if row != self._original.get(key)}


class Service:
    """A fresh database. It has no idempotency keys: a request that comes twice is carried out twice."""

    def __init__(self, checkout):
        self._tools = checkout.tools
        self._tables = {name: Table(checkout.database[name]) for name in ("users", "reservations")}
        self._data = {**self._tables, "flights": checkout.database["flights"]}  # No tool changes a flight.
        self.log = []
        """Each request that arrived: its tool, arguments and answer."""
        self.effects = Counter()
        """The requests that changed the database."""

    async def request(self, name, arguments):
        return self.carry_out(name, arguments)

    def carry_out(self, name, arguments):
        before = self.changes() if name in WRITES else None
        answer = self.read(name, **deepcopy(arguments))
        self.log.append((name, arguments, answer))
        if name in WRITES and self.changes() != before:
            self.effects[name, json.dumps(arguments, sort_keys=True)] += 1
        return answer

    def read(self, name, /, **arguments):
        return self._tools[name].invoke(data=self._data, **arguments)

    def changes(self):
        return {name: table.changes() for name, table in self._tables.items()}


# With no keys, a write is looked up by reading the record that it changes, before and after.


async def reservation(reservation_id):
    return {
        "id": reservation_id,
        "record": SERVICE.get().read("get_reservation_details", reservation_id=reservation_id),
    }


async def user(user_id):
    return {"id": user_id, "record": SERVICE.get().read("get_user_details", user_id=user_id)}


async def find_change(effect):
    now = await reservation(effect.details["id"])
    return fsm.NotApplied() if now == effect.details else fsm.Applied(now["record"])


async def find_booking(effect):
    for reservation_id in await _added(effect, "reservations"):
        return fsm.Applied((await reservation(reservation_id))["record"])
    return fsm.NotApplied()


async def find_certificate(effect):
    for id in await _added(effect, "payment_methods"):
        amount = json.loads((await user(effect.details["id"]))["record"])["payment_methods"][id]["amount"]
        return fsm.Applied(f"Certificate {id} added to user {effect.details['id']} with amount {amount}.")
    return fsm.NotApplied()


async def _added(effect, field):
    before, now = effect.details["record"], (await user(effect.details["id"]))["record"]
    return set() if now == before else {*json.loads(now)[field]} - {*json.loads(before)[field]}


_CHANGE = {"subject": lambda reservation_id: reservation_id, "details": reservation, "reconcile": find_change}
WRITES = {
    "book_reservation": {"subject": lambda user_id: user_id, "details": user, "reconcile": find_booking},
    "send_certificate": {"subject": lambda user_id: user_id, "details": user, "reconcile": find_certificate},
    "cancel_reservation": _CHANGE,
    "update_reservation_baggages": _CHANGE,
    "update_reservation_flights": _CHANGE,
    "update_reservation_passengers": _CHANGE,
}
