"""What a diff and a freshness check see of a guard."""

import runpy

import pytest

from agentfsm import Definition, Row, diagram
from agentfsm.diagram.difference import Difference
from agentfsm.diagram.formats import SUFFIXES, is_fresh
from agentfsm.diagram.guards import code_of

HEAD = "import dataclasses, decimal, enum, functools, operator, re, types, transitions, agentfsm\n"
LIMITS = {
    "literal": "def guard(facts): return facts.cents < 5000",
    "global": "LIMIT = 5000\ndef guard(facts): return facts.cents < LIMIT",
    "default": "def guard(facts, limit=5000): return facts.cents < limit",
    "closure": "def under(limit): return lambda facts: facts.cents < limit\nguard = under(5000)",
    "helper": "def limit(n): return limit(n - 1) if n else 5000\nguard = lambda facts: facts.cents < limit(2)",
    "cached helper": "@functools.cache\ndef limit(): return 5000\nguard = lambda facts: facts.cents < limit()",
    "comprehension": "LIMIT = 5000\nguard = lambda facts: all(line < LIMIT for line in facts.lines)",
    "second lambda": "other, guard = (lambda facts: facts.cents < 1), (lambda facts: facts.cents < 5000)",
    "dict": "LIMITS = {'eur': 5000}\nguard = lambda facts: facts.cents < LIMITS.get(facts.currency)",
    "long list": "IDS = [*range(500), 5000]\nguard = lambda facts: facts.id in IDS",
    "decimal": "LIMIT = decimal.Decimal('5000')\nguard = lambda facts: facts.cents < LIMIT",
    "text": "OWNER = 'user 5000'\nguard = lambda facts: facts.user == OWNER",
    "pattern": "ID = re.compile('5000')\nguard = lambda facts: ID.match(facts.id)",
    "enum": "class Limit(enum.IntEnum): SMALL = 5000\nguard = lambda facts: facts.cents < Limit.SMALL",
    "module": "config = types.ModuleType('c'); config.LIMIT = 5000\nguard = lambda facts: facts.cents < config.LIMIT",
    "partial": "def under(limit, facts): return facts.cents < limit\nguard = functools.partial(under, 5000)",
    "built-in": "guard = functools.partial(operator.gt, 5000)",
    "decorator": "def cap(f): return functools.wraps(f)(lambda x: x < 5000 and f(x))\n@cap\ndef guard(x): return x",
    "object": "@dataclasses.dataclass(slots=True)\nclass Under:\n limit: int\n"
    " def __call__(self, f): return f < self.limit\nguard = Under(5000)",
    "property": "class Shop:\n @property\n def limit(self): return 5000\n def small(self, f): return f < self.limit\n"
    "guard = Shop().small",
    "class": "class Rule:\n LIMIT = 5000\n def ok(self, f): return f < self.LIMIT\nguard = lambda f: Rule().ok(f)",
    "getter": "guard = operator.attrgetter('under_5000')",
    "no source": "LIMIT = 5000\nexec('def guard(facts): return facts.cents < LIMIT')",
    "imported": "class Shop:\n LIMIT = 5000\n def small(self, cents): return cents < self.LIMIT\n"
    "theirs = transitions.Machine(Shop(), states=['a', 'b'], initial='a', transitions=[['go', 'a', 'b', 'small']])\n"
    "guard = agentfsm.Definition.from_transitions(theirs).guards['small']",
}


@pytest.fixture
def table(tmp_path):
    def table(source):
        path = tmp_path / f"flow{len(list(tmp_path.iterdir()))}.py"
        path.write_text(HEAD + source + "\n")
        guards = {"ok": runpy.run_path(str(path), run_name="__main__")["guard"]}
        return Definition(states="a", initial="a", final="a", rows=[Row("go", "a", guards="ok")], guards=guards)

    return table


@pytest.mark.parametrize("source", LIMITS.values(), ids=LIMITS)
def test_a_raised_limit_is_seen_wherever_it_is_kept(table, source):
    export = diagram.from_json(diagram.to_json(table(source)))
    assert not Difference(export, table(source))
    assert Difference(export, table(source.replace("5000", "500000")))


def test_a_diff_shows_only_the_lines_that_changed(table):
    old, new = table(LIMITS["global"]), table(LIMITS["global"].replace("5000", "500_000"))
    assert "| code of `ok` | `LIMIT = 5000` | `LIMIT = 500000` |" in Difference(old, new).to_markdown()


@pytest.mark.parametrize("format", SUFFIXES)
def test_every_format_goes_stale(table, tmp_path, format):
    path = tmp_path / f"saved{SUFFIXES[format]}"
    diagram.write(table(LIMITS["global"]), path)
    assert is_fresh(table(LIMITS["global"]), path, format)
    assert not is_fresh(table(LIMITS["global"].replace("5000", "500000")), path, format)


def test_the_text_depends_on_neither_the_layout_nor_the_python_version(table):
    source = '''
TAGS, TOKEN = {"b", "a"}, "hunter2"
def guard(facts: "Order") -> bool:
    """Says what it does."""
    # A comment.
    return (
        f"{facts.tags['x']!r:>{5}}" in TAGS
        and facts.token == TOKEN
    )
'''
    assert code_of(table(source).guards["ok"]) == (
        "def guard(facts):",
        """    return f"{facts.tags['x']!r:>{5}}" in TAGS and facts.token == TOKEN""",
        "TAGS = {<text d749929fe94b>, <text fa34b15a4eb8>}",
        "TOKEN = <text 710d7bffec6b>",
    )
