"""What a `Spec` claims about its tools, and what a path must remember for `check` to judge those claims."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agentfsm.machine.definition import Definition
from agentfsm.machine.validation import ALL_TOOLS, nearest


class History(NamedTuple):
    """Only what some claim asks about, which keeps the search small and finite."""

    passed: frozenset[str] = frozenset()
    """The triggers that were taken and the phases that were entered."""
    calls: tuple[str, ...] = ()
    """A tool's name for each time that it succeeded, sorted."""


class Claims:
    def __init__(
        self, definition: Definition, requires: Mapping[str, tuple[str, ...]], at_most: Mapping[str, int]
    ) -> None:
        self._definition = definition
        self._requires = requires
        self._at_most = at_most
        self._milestones = {name for names in requires.values() for name in names}
        self.tools = tuple(dict.fromkeys([*requires, *at_most]))
        for mistake in self._mistakes():
            raise ValueError(mistake)

    @property
    def titles(self) -> list[str]:
        orders = [_only_after(tool, name) for tool, names in self._requires.items() for name in names]
        return orders + [_no_more_than(tool, most) for tool, most in self._at_most.items()]

    def broken_by(self, tool: str, history: History) -> Iterator[str]:
        """The titles of the claims that a call to `tool` would break."""
        yield from (_only_after(tool, name) for name in self._requires.get(tool, ()) if name not in history.passed)
        if history.calls.count(tool) == self._at_most.get(tool):
            yield _no_more_than(tool, self._at_most[tool])

    def after_call(self, tool: str, history: History) -> History:
        return history._replace(calls=tuple(sorted((*history.calls, tool)))) if tool in self._at_most else history

    def after_passing(self, names: set[str], history: History) -> History:
        return history._replace(passed=history.passed | (names & self._milestones))

    def _mistakes(self) -> Iterator[str]:
        """A misspelt tool is allowed nowhere, so any claim about it would hold."""
        definition = self._definition
        open_ended = not definition.tools or (ALL_TOOLS,) in definition.tools.values()
        for tool in self.tools:
            if tool not in definition.tool_names and not open_ended:
                yield f"Machine {definition.name!r} has no tool {tool!r}.{nearest(tool, definition.tool_names)}"
        known = (*definition.triggers, *definition.states)
        for name in sorted(self._milestones.difference(known)):
            yield f"Machine {definition.name!r} has no trigger or phase {name!r}.{nearest(name, known)}"
        for tool, most in self._at_most.items():
            if type(most) is not int or most < 0:
                yield f"at_most gives {tool!r} the limit {most!r}. Give a whole number of calls."
            if not may_write(definition, tool):
                yield f"at_most can't bound {tool!r}: it is not in writes, and a phase lets reads run in parallel."


def may_write(definition: Definition, tool: str) -> bool:
    """A table that doesn't list its writes is searched as if every tool were one."""
    return tool in definition.writes or not definition.writes


def _only_after(tool: str, milestone: str) -> str:
    return f"{tool} is allowed only after {milestone}."


def _no_more_than(tool: str, most: int) -> str:
    return f"{tool} is allowed at most {'once' if most == 1 else f'{most} times'}."
