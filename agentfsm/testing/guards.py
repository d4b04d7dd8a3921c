"""Reasoning about guards without their code: each is a value that may be true or false."""

from collections.abc import Iterable, Mapping, Sequence

from agentfsm.machine.definition import Row

Values = Mapping[str, bool]


def demands(row: Row) -> Values:
    return dict.fromkeys(row.guards, True) | dict.fromkeys(row.unless, False)


def values_that(*, take: Iterable[Values], skip: Sequence[Values]) -> Values | None:
    """Guard values that meet all demands in `take`, and fail one of each in `skip`. `None` if there are none."""
    required: dict[str, bool] = {}
    for wanted in take:
        for guard, value in wanted.items():
            if required.setdefault(guard, value) != value:
                return None
    choices = [(required, 0)]
    while choices:
        values, done = choices.pop()
        while done < len(skip) and any(values.get(guard, value) != value for guard, value in skip[done].items()):
            done += 1
        if done == len(skip):
            return values
        choices += [
            (values | {guard: not value}, done + 1) for guard, value in skip[done].items() if guard not in values
        ]
    return None


def in_words(values: Values) -> str:
    return " and ".join(f"{guard} {'passes' if value else 'fails'}" for guard, value in values.items())
