"""Values to and from JSON data, through cattrs. Nothing here pickles or imports by name."""

from __future__ import annotations

import json
from datetime import time, timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

import attrs

from agentfsm.machine.records import PAYLOAD, Outcome, StepRecord

if TYPE_CHECKING:
    from cattrs import Converter

SIZE_LIMIT = 16 * 2**20
"""The most characters of JSON that a stored result or checkpoint may take."""


def _is_pydantic(cls: Any) -> bool:
    return hasattr(cls, "model_validate") and hasattr(cls, "model_dump")


@cache
def json_converter() -> Converter:
    # Importing these takes as long as all the rest of `import agentfsm`, and many runs never need them.
    from decimal import Decimal
    from uuid import UUID

    from cattrs.gen import make_dict_unstructure_fn, override
    from cattrs.preconf.json import make_converter

    converter = make_converter()
    converter.register_unstructure_hook_func(_is_pydantic, lambda value: value.model_dump(mode="json", by_alias=True))
    converter.register_structure_hook_func(_is_pydantic, lambda data, cls: cls.model_validate(data))
    for text_type in (Decimal, UUID):
        converter.register_unstructure_hook(text_type, str)
        converter.register_structure_hook(text_type, lambda data, cls: cls(str(data)))
    converter.register_unstructure_hook(time, time.isoformat)
    converter.register_structure_hook(time, lambda data, _: time.fromisoformat(data))
    converter.register_unstructure_hook(timedelta, timedelta.total_seconds)
    converter.register_structure_hook(timedelta, lambda data, _: timedelta(seconds=data))
    for record in (StepRecord, Outcome):
        omitted: Any = {f.name: override(omit=True) for f in attrs.fields(record) if f.metadata == PAYLOAD}
        converter.register_unstructure_hook(record, make_dict_unstructure_fn(record, converter, **omitted))
    converter.register_structure_hook(BaseException, lambda data, _: None)
    return converter


def to_data(value: Any) -> Any:
    """Plain dicts, lists and scalars, as far as `value` has such a form. Records leave their payloads out."""
    return json_converter().unstructure(value)


def from_data(data: Any, declared: Any) -> Any:
    return data if declared is Any else json_converter().structure(data, declared)


def dumps(value: Any) -> str:
    """JSON text to store. Raises `TypeError` or `ValueError` if there is none within `SIZE_LIMIT`."""
    text = json.dumps(value, default=_one_level, separators=(",", ":"))
    if len(text) > SIZE_LIMIT:
        raise ValueError(f"it takes {len(text):,} characters of JSON, and the limit is {SIZE_LIMIT:,}")
    return text


def _one_level(value: Any) -> Any:
    data = to_data(value)
    if data is value:
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return data
