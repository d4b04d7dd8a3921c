"""What the run's phase offers one model call. Each integration applies this to its framework's request.

Only the request is changed. The agent keeps all of its tools, so a call of one that is not on offer is refused with the
phase's reason, and not as an unknown tool.
"""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from agentfsm.extension import RunControl
from agentfsm.integrations.core.policy import Policy


class Offering:
    def __init__(self, policy: Policy, tools: Mapping[str, bool], elsewhere: Iterable[str] = ()) -> None:
        """Make it just before the model call. `tools` says of each tool that takes a step whether it is a write.

        `elsewhere` names the tools of the other agents that are guarded together with this one.
        """
        run = policy.run()
        control, offer = RunControl(run), run.offer
        policy.check_names(chain(tools, elsewhere))
        control.note_tools(tools.keys())
        if clashes := [trigger for trigger in control.model_triggers if trigger in tools]:
            raise ValueError(f"{clashes[0]!r} names both a tool and a trigger that the model may fire. Rename one.")
        self.triggers = offer.triggers
        """Each is offered as a tool with no arguments, after the others."""
        self.instructions = offer.instructions
        self._has_no_tools = offer.tools == ()
        self._withheld = {name for name, write in tools.items() if not offer.allows(name, write=write)}
        self._withheld.update(control.model_triggers)

    @property
    def changes_anything(self) -> bool:
        return bool(self._withheld or self._has_no_tools or self.instructions)

    def keeps(self, name: str | None = None) -> bool:
        """For one of the request's own tools. One that takes no step, as a hosted tool, goes only if all do."""
        return not self._has_no_tools and name not in self._withheld

    def withholds(self, name: str | None) -> bool:
        """For a setting that forces the model to call this tool, which a provider refuses if it is not on offer."""
        return name in self._withheld and name not in self.triggers

    def after(self, instructions: str | None) -> str | None:
        """The agent's own instructions come first, as they are the same in every phase."""
        return "\n\n".join(filter(None, (instructions, self.instructions))) or instructions


def no_arguments() -> dict[str, Any]:
    """The schema of a trigger's tool."""
    return {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
