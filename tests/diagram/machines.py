"""Machines to draw."""

import itertools
import random

from agentfsm import Definition, Row


def small(facts):
    """The refund is under `limit` | 50 <euros>."""
    return facts.cents < 5000


SUPPORT = Definition(
    name="support",
    states=["triage", "review", "refunding", "done"],
    initial="triage",
    final="done",
    guards=[small],
    tools={"triage": ["find_order"], "review": [], "refunding": ["find_order", "refund"]},
    writes="refund",
    rows=[
        Row("refund", "triage", "refunding", guards="small", path="normal"),
        Row("refund", "triage", "review"),
        Row("approve", "review", "refunding", by="caller"),
        Row("reply", "refunding", "done", path="normal"),
    ],
)

DRIVEN = Definition(
    states=["verify", "serve", "confirm", "paid", "human"],
    initial="verify",
    final=["paid", "human"],
    lasts="conversation",
    groups={"known": ["serve", "confirm"]},
    tools={"verify": ["find_user"], "serve": "*", "confirm": ["refund"]},
    instructions={"verify": "Ask who it is."},
    rows=[
        Row("verified", "verify", "serve", on="find_user"),
        Row("give_up", "verify", "human", after_turns=4, after=90),
        Row("ask", "serve", "confirm"),
        Row("refunded", "confirm", "paid", on="refund"),
        Row("escalate", "known", "human", by="model", description="The customer asks for a person."),
    ],
)

ODD_NAMES = [
    *('say "hi"', "it's", "two  spaces", "<b>bold</b>", "<script>alert(1)</script>", "a &amp; b", "&", "Éire 退款"),
    *("node", "graph", "subgraph", "end", "start", "legend", "a-b", "a_b", "a b", "a:b", "a -> b", "{x|y}", "]]>"),
    *("back\\", "\\N", "a\\|b", "`tick`", "*star*", "_under_", "[a](b)", "#35;", "%%{init}%%", "$$x$$", "fa:fa-car"),
    *("1. one", "- item", "@someone", "$id"),
]


def chain(names):
    """Each name is a state, a trigger, a guard and a tool."""
    return Definition(
        name=names[0],
        states=names,
        initial=names[0],
        final=names[-1],
        guards=dict.fromkeys(names, small),
        tools=dict.fromkeys(names[:-1], names[:2]),
        instructions={names[0]: " ".join(names)},
        groups={names[1]: names[:2]},
        rows=[Row(name, name, following, guards=name) for name, following in itertools.pairwise(names)],
    )


def generated(seed, size=None, extra=None):
    """With shared rows, groups that nest or overlap, guarded rivals, rows that stay and rows out of ends."""
    rng = random.Random(seed)
    states = [f"s{number}" for number in range(size or rng.randint(3, 12))]
    cut = len(states) - rng.randint(1, min(5, len(states) - 1))
    inner, ends = states[:cut], states[cut:]
    rows = [Row(f"next{n}", states[n], states[n + 1], path="normal") for n in range(cut - 1)]
    rows += [Row(f"end_{end}", inner[-1], end) for end in ends]
    groups = {
        f"group{n}": states[(at := rng.randrange(cut)) : at + rng.randint(1, 5)] for n in range(rng.randint(0, 3))
    }
    for number in range(extra or rng.randint(0, 6)):
        pool = rng.choice([inner, ends, states, *groups.values()])
        sources = rng.sample(pool, 1 if extra else rng.choice([1, len(pool), max(1, len(pool) - 1)]))
        for guards, unless in rng.choice([[((), ())], [("a", ()), ((), ())], [("a", "b"), ("b", ()), ((), ())]]):
            dest, path = rng.choice([None, *states]), rng.choice([None, None, "stop"])
            rows.append(Row(f"t{number}", sources, dest, guards=guards, unless=unless, path=path))
            sources = sources[: rng.choice([1, len(sources)])]
    guards = {"a": small, "b": small}
    return Definition(states=states, initial="s0", final=ends, rows=rows, guards=guards, groups=groups)
