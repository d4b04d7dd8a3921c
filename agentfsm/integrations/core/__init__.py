"""What every integration shares. Each of them only connects this to one framework's seam."""

from agentfsm.integrations.core.calls import Call
from agentfsm.integrations.core.history import Answered, Asked, History
from agentfsm.integrations.core.invocation import Invocation
from agentfsm.integrations.core.offers import Offering, no_arguments
from agentfsm.integrations.core.policy import Declarations, Policy
from agentfsm.integrations.core.refusals import ErrorResult
from agentfsm.integrations.core.results import (
    CUT_OFF,
    MAY_HAVE_HAPPENED,
    NEVER_STARTED,
    NOT_WHOLE,
    ORDINARY_ERRORS,
    UNCHECKED,
    Result,
    as_text,
)

__all__ = [
    "CUT_OFF",
    "MAY_HAVE_HAPPENED",
    "NEVER_STARTED",
    "NOT_WHOLE",
    "ORDINARY_ERRORS",
    "UNCHECKED",
    "Answered",
    "Asked",
    "Call",
    "Declarations",
    "ErrorResult",
    "History",
    "Invocation",
    "Offering",
    "Policy",
    "Result",
    "as_text",
    "no_arguments",
]
