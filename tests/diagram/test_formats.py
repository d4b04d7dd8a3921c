import html
import json
import re
from pathlib import Path

import attrs
import pytest
from markdown_it import MarkdownIt

from agentfsm import RUN, STEP, Machine, diagram
from agentfsm.diagram.formats import SUFFIXES, is_fresh
from agentfsm.machine.built_in import BUILT_IN
from agentfsm.machine.records import Outcome, StepRecord
from agentfsm.machine.validation import InvalidDefinition
from tests.diagram.machines import DRIVEN, ODD_NAMES, SUPPORT, chain


def cells(markdown):
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in page.split("<tr>")]
    return [[html.unescape(re.sub("</?code>", "", cell)) for cell in row] for row in rows if row]


@pytest.mark.parametrize("definition", BUILT_IN.values(), ids=repr)
@pytest.mark.parametrize("format", SUFFIXES)
def test_our_committed_diagrams_are_fresh(definition, format):
    path = Path(__file__).parents[2] / "diagrams" / (definition.name + SUFFIXES[format])
    assert is_fresh(definition, path, format), "Run: agentfsm diagram -o diagrams/"


def test_markdown_has_rows_guards_and_tools():
    assert cells(diagram.to_markdown(SUPPORT)) == [
        ["triage", "refund", "small", "refunding", "by caller or agent", "normal"],
        ["triage", "refund", "", "review", "by caller or agent", ""],
        ["review", "approve", "", "refunding", "by caller", ""],
        ["refunding", "reply", "", "done", "by caller or agent", "normal"],
        ["small", "The refund is under limit | 50 <euros>.", "def small(facts):<br>    return facts.cents < 5000"],
        ["triage", "find_order"],
        ["review", "none"],
        ["refunding", "find_order, refund"],
    ]


def test_names_stay_text_in_markdown():
    rows = cells(diagram.to_markdown(chain(ODD_NAMES)))[: len(ODD_NAMES) - 1]
    assert [row[:3] for row in rows] == [[name] * 3 for name in ODD_NAMES[:-1]]


def test_names_stay_text_in_mermaid():
    nodes = re.findall(
        r'^ +(\w+)(?:\(|\[\[)"([^"]*)"(?:\)|\]\])$', diagram.to_mermaid(chain(ODD_NAMES), stops=False), re.M
    )
    labels = [label.split("<br>")[0] for _, label in nodes]
    assert len({id for id, _ in nodes}) == len(ODD_NAMES)
    assert not re.search(r"[<>&`$%*\\]|fa:", "".join(labels))
    assert {re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) for label in labels} == set(ODD_NAMES)


@pytest.mark.parametrize("format", SUFFIXES)
def test_control_characters_and_very_long_names_can_be_written(format, tmp_path):
    definition, path = chain(["a\nb", "\x1b[2J\0", " ", "退" * 500]), tmp_path / f"odd{SUFFIXES[format]}"
    diagram.write(definition, path)
    assert is_fresh(definition, path, format)
    assert format == "png" or b"\x1b" not in path.read_bytes()


@pytest.mark.parametrize("definition", [RUN, STEP, SUPPORT, DRIVEN, chain(ODD_NAMES)], ids=repr)
def test_json_keeps_everything(definition):
    copy = diagram.from_json(diagram.to_json(definition))
    assert attrs.evolve(copy, guards=definition.guards) == definition
    assert diagram.to_markdown(copy) == diagram.to_markdown(definition)


def test_a_name_too_long_to_draw_is_refused():
    with pytest.raises(ValueError, match="Keep it to 500 characters"):
        diagram.to_svg(chain(["a", "x" * 20_000]))


@pytest.mark.parametrize("fields", [{"name": None}, {"tools": {"triage": [7]}}, {"rows": [{}]}, {"colour": "red"}])
def test_a_damaged_export_is_refused(fields):
    with pytest.raises(InvalidDefinition):
        diagram.from_json(json.dumps(json.loads(diagram.to_json(SUPPORT)) | fields))


def test_a_guard_from_json_refuses_to_guess():
    with pytest.raises(InvalidDefinition, match="'small' came from JSON"):
        Machine(diagram.from_json(diagram.to_json(SUPPORT))).fire("refund")


def test_a_definition_shows_in_a_notebook():
    assert 'id="support-triage"' in SUPPORT._repr_mimebundle_(include=None, exclude=None)["image/svg+xml"]


def test_without_graphviz_images_name_the_mend_and_a_notebook_gets_the_table(no_graphviz):
    with pytest.raises(diagram.RendererMissing, match=r"agentfsm\[render\]"):
        diagram.to_svg(RUN)
    assert SUPPORT._repr_mimebundle_() == {"text/markdown": diagram.to_markdown(SUPPORT)}


def test_an_outcome_shows_in_a_notebook_without_payloads():
    step = StepRecord(
        id="1", name="<refund>", kind="write", status="succeeded", effect_status="confirmed", result="4242"
    )
    shown = Outcome(run_id="r", state="cancelled", stop_reason="cancel", steps=(step,))._repr_mimebundle_()["text/html"]
    assert "It was cancelled." in shown
    assert "<td>&lt;refund&gt;</td><td>write</td><td>succeeded</td><td>confirmed</td>" in shown
    assert "4242" not in shown
    assert "<refund>" not in shown
