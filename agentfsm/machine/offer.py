"""What a model call is offered in a phase."""

from collections.abc import Mapping

from attrs import evolve, field, frozen

from agentfsm.machine.definition import Actor, Definition
from agentfsm.machine.validation import ALL_TOOLS

_CLOSING = (
    "This run has reached its limit, so no more tools can be called. Give your final answer now, from what you already "
    "know, and say what is left undone."
)


@frozen(kw_only=True)
class Offer:
    """It is the same, in the same order, for as long as the phase lasts, so that a provider's prompt cache holds.

    With no arguments, it is what a run without phases offers: every tool, and nothing else.
    """

    tools: tuple[str, ...] | None = None
    """The names of the tools to offer, or `None` if the phase doesn't list them. `allows` works in both cases."""
    triggers: Mapping[str, str] = field(factory=dict, hash=False)
    """Each trigger that the model may fire, with its description. Offer it as a tool that takes no arguments."""
    instructions: str = ""
    reads_only: bool = False
    """The phase is an end that `tools` doesn't list."""

    @classmethod
    def of(cls, definition: Definition, phase: str) -> Offer:
        listed = definition.tools.get(phase)
        triggers: dict[str, str] = {}
        for row in definition.rows_from(phase):
            if Actor.MODEL in row.by:
                rivals = definition.rows_for(phase, row.trigger)
                described = " ".join(dict.fromkeys(rival.description for rival in rivals if rival.description))
                triggers.setdefault(str(row.trigger), described or f"Moves on to the phase {row.dest or phase}.")
        return cls(
            tools=None if listed is None or ALL_TOOLS in listed else listed,
            triggers=triggers,
            instructions=definition.instructions.get(phase, ""),
            reads_only=listed is None and bool(definition.tools),
        )

    def allows(self, tool: str, *, write: bool) -> bool:
        return not (write and self.reads_only) and (self.tools is None or tool in self.tools)

    def for_closing_answer(self) -> Offer:
        return Offer(tools=(), instructions=f"{self.instructions}\n\n{_CLOSING}".lstrip())

    def widened_by(self, other: Offer) -> Offer:
        """With the tools and triggers of another phase as well."""
        tools = None if self.tools is None or other.tools is None else tuple(dict.fromkeys(self.tools + other.tools))
        reads_only = self.reads_only and other.reads_only
        return evolve(self, tools=tools, triggers={**other.triggers, **self.triggers}, reads_only=reads_only)

    def within(self, outer: Offer) -> Offer:
        """For a child run: its own triggers and instructions, and only the tools that the run around it allows too."""
        tools = outer.tools if self.tools is None else tuple(t for t in self.tools if outer.allows(t, write=False))
        return evolve(self, tools=tools, reads_only=self.reads_only or outer.reads_only)
