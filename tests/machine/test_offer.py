import pytest

from agentfsm.machine.offer import Offer
from tests.diagram.machines import DRIVEN


def test_a_phase_offers_its_tools_its_instructions_and_the_models_triggers():
    assert Offer.of(DRIVEN, "verify") == Offer(tools=("find_user",), instructions="Ask who it is.")
    assert Offer.of(DRIVEN, "serve") == Offer(triggers={"escalate": "The customer asks for a person."})


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("tool", ["find_user", "refund"])
def test_a_child_is_offered_what_both_tables_allow(tool, write):
    for own in DRIVEN.states:
        for outer in DRIVEN.states:
            offer = Offer.of(DRIVEN, own).within(Offer.of(DRIVEN, outer))
            assert offer.allows(tool, write=write) == all(DRIVEN.allows(at, tool, write=write) for at in (own, outer))
