"""The SVG, as a browser lays it out."""

import itertools
import math

import pytest

from agentfsm import RUN, STEP, diagram
from tests.diagram.machines import DRIVEN, ODD_NAMES, SUPPORT, chain, generated

CROSSED = """() => {
  const texts = [...document.querySelectorAll("text")].map(text => [text, text.getBBox()]);
  const crossed = new Set();
  for (const path of document.querySelectorAll("path")) {
    for (let at = 0, length = path.getTotalLength(); at < length; at += 4) {
      const {x, y} = path.getPointAtLength(at);
      for (const [text, box] of texts)
        if (x > box.x + 1 && x < box.x + box.width - 1 && y > box.y + 2 && y < box.y + box.height - 2)
          crossed.add(text.textContent);
    }
  }
  return [...crossed];
}"""


@pytest.mark.parametrize("definition", [RUN, STEP, SUPPORT, DRIVEN, *map(generated, range(4))], ids=repr)
def test_no_line_crosses_a_label(page, definition):
    page.set_content(diagram.to_svg(definition))
    assert page.evaluate(CROSSED) == []


@pytest.mark.parametrize("definition", [RUN, SUPPORT, DRIVEN], ids=repr)
def test_arrows_leave_a_box_well_apart(page, definition):
    page.set_content(diagram.to_svg(definition))
    dots = page.locator(".arrow ellipse").evaluate_all("dots => dots.map(dot => [dot.getBBox().x, dot.getBBox().y])")
    assert len(dots) >= 3
    assert min(math.dist(*pair) for pair in itertools.combinations(dots, 2)) > 40


def test_names_stay_text(page, tmp_path):
    definition = chain(ODD_NAMES)
    diagram.write(definition, tmp_path / "odd.svg")
    page.goto((tmp_path / "odd.svg").as_uri())
    assert page.locator("parsererror, script").count() == 0
    for name in ODD_NAMES:
        shown = page.locator(f"#{diagram.state_id(definition, name)} text").first.text_content()
        assert shown.replace("\N{NO-BREAK SPACE}", " ") == name


def test_the_class_current_highlights_a_state(page):
    page.set_content(diagram.to_svg(RUN))
    assert [page.locator(f"#run-{state} text").first.text_content() for state in RUN.states] == list(RUN.states)
    page.locator("#run-draining").evaluate("state => state.classList.add('current')")
    width = "outline => getComputedStyle(outline).strokeWidth"
    assert [page.locator(f"#run-{state} path").evaluate(width) for state in ("draining", "ready")] == ["4px", "1px"]


@pytest.mark.parametrize(("scheme", "light_text"), [("light", False), ("dark", True)])
def test_text_stands_out_from_every_fill(page, scheme, light_text):
    page.emulate_media(color_scheme=scheme)
    page.set_content(diagram.to_svg(RUN))
    brightness = """shapes => shapes.map(shape => getComputedStyle(shape).fill).filter(fill => fill != "none")
        .map(fill => fill.match(/\\d+/g).reduce((sum, part) => sum + part / 765, 0))"""
    texts = page.locator("text").evaluate_all(brightness)
    fills = page.locator(".graph > polygon, .state path, .cluster path").evaluate_all(brightness)
    assert (min(texts) - max(fills) if light_text else min(fills) - max(texts)) > 0.35
