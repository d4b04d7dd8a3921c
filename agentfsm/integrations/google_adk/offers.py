"""Applies the run's offer to a model's request."""

from google.adk.models.llm_request import LlmRequest
from google.genai import types

from agentfsm.integrations.core import Offering


def offered(request: LlmRequest, offering: Offering) -> LlmRequest:
    """A copy, since a callback may send the same request again."""
    if not offering.changes_anything:
        return request
    tools = []
    for tool in request.config.tools or ():
        if isinstance(tool, types.Tool) and tool.function_declarations:
            kept = [each for each in tool.function_declarations if offering.keeps(each.name)]
            tool = tool.model_copy(update={"function_declarations": kept or None})
        if tool != types.Tool() and offering.keeps():
            tools.append(tool)
    triggers = [types.FunctionDeclaration(name=name, description=text) for name, text in offering.triggers.items()]
    functions = next((each for each in tools if isinstance(each, types.Tool) and each.function_declarations), None)
    if functions is not None:  # Some of ADK's models read only the first list of functions.
        functions.function_declarations = [*(functions.function_declarations or ()), *triggers]
    elif triggers:
        tools.insert(0, types.Tool(function_declarations=triggers))
    changes = {"tools": tools} if tools else {"tools": None, "tool_config": None}
    request = request.model_copy(update={"config": request.config.model_copy(update=changes)})
    if offering.instructions:
        request.append_instructions([offering.instructions])
    return request
