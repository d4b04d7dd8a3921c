"""The chat's phases, and what is proved of them.

agentfsm check examples/support_chat/table.py:PROOF
agentfsm diagram examples/support_chat/table.py:SUPPORT --no-stops -o examples/support_chat/support.svg
"""

import agentfsm as fsm
from agentfsm import Row
from agentfsm.testing import Spec

LIMIT = 5000


def found(facts):
    """The tool found what it was asked for."""
    return facts.result is not None


def small(facts):
    """The order cost less than the limit for a refund without a person."""
    return facts.result["cents"] < LIMIT


SUPPORT = fsm.Definition(
    name="support",
    states=["identify", "look_up", "confirm", "pay", "paid", "human"],
    initial="identify",
    final=["paid", "human"],
    groups={"known": ["look_up", "confirm", "pay"]},
    lasts="conversation",
    tools={"identify": ["find_customer"], "look_up": ["find_order"], "confirm": [], "pay": ["refund"]},
    writes=["refund"],
    instructions={
        "identify": "Find the customer by their email address before anything else.",
        "look_up": "Find the order that they want refunded.",
        "confirm": "Say what would be refunded, and ask them to press Confirm.",
        "pay": "They have confirmed. Refund the order.",
        "paid": "Say that the refund is on its way.",
        "human": "Say that a colleague will take over.",
    },
    guards=[found, small],
    rows=[
        Row("identified", "identify", "look_up", on="find_customer", guards="found", path="normal"),
        Row("give_up", "identify", "human", after_turns=6),
        Row("priced", "look_up", "confirm", on="find_order", guards=["found", "small"], path="normal"),
        Row("priced", "look_up", "human", on="find_order", guards="found"),
        Row("confirmed", "confirm", "pay", by="caller", path="normal"),
        Row("refunded", "pay", "paid", on="refund", path="normal"),
        Row("hand_over", "known", "human", by="model", description="The customer asks for a person."),
    ],
)

PROOF = Spec(
    SUPPORT,
    facts=[{"result": None}, {"result": {"cents": LIMIT - 1}}, {"result": {"cents": LIMIT}}],
    requires={"refund": ["identified", "confirmed"]},
    at_most={"refund": 1},
)
