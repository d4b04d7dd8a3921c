"""The Python blocks of each page run as one script, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import agentfsm as fsm
from agentfsm import extension

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def text_of(page):
    return page.read_text(encoding="utf-8")


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text_of(page), re.M | re.S))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.M | re.S)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def run_code(name, folder):
    (folder / "page.py").write_text(code_of(PAGES[name]), encoding="utf-8")
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if code_of(page) and name != "README"])
def test_the_code_of_a_page_runs(name, tmp_path):
    run_code(name, tmp_path)


def test_the_readme_shows_what_its_example_prints(tmp_path):
    def words(text):
        return re.sub(r"[0-9a-f]{12,}…?|\d+\.\d+", "", text).split()

    shown = re.search(r"^```text\n(.*?)^```", text_of(PAGES["README"]), re.M | re.S)[1]
    assert words(run_code("README", tmp_path)) == words(shown)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_reference_has_every_public_name():
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", prose_of(PAGES["api"])))))
    public = {*fsm.__all__, *(name for name in vars(fsm.Run) if not name.startswith("_"))}
    assert public - mentioned == set()


def test_the_extension_page_has_every_name_of_its_module():
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", prose_of(PAGES["extension"])))))
    classes = (fsm.Observer, extension.StepView, extension.RunControl, extension.ToolCall)
    public = {*extension.__all__, *(name for cls in classes for name in vars(cls) if not name.startswith("_"))}
    assert public - mentioned == set()
