"""What a guard is given. It reads a fact as an attribute, whether the facts came by name, as a dict or as an object."""

from typing import Any


class Facts(dict[str, Any]):
    """A dict whose keys are attributes too. It is hashable so that `check` can remember it, so don't change one."""

    def __getattribute__(self, name: str) -> Any:
        # Before the dict's own attributes, since a fact may well be called `items` or `values`.
        return self[name] if name in self else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There is no fact {name!r}. The facts are {list(self)}.")

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(dict.items(self)))


def as_facts(value: Any) -> Any:
    return Facts(value) if type(value) in (dict, frozendict) else value
