"""Values to and from JSON data, through cattrs. Nothing here pickles or imports by name."""

import json
from datetime import time, timedelta
from functools import cache, lru_cache
from types import UnionType
from typing import Any, get_args, get_type_hints
lazy from decimal import Decimal
lazy from uuid import UUID

import attrs
lazy from cattrs import Converter, transform_error
lazy from cattrs.cols import is_namedtuple
lazy from cattrs.gen import make_dict_unstructure_fn, override
lazy from cattrs.preconf.json import make_converter

from agentfsm.machine.records import PAYLOAD, Outcome, StepRecord

SIZE_LIMIT = 16 * 2**20
"""The most characters of JSON that a stored result or checkpoint may take."""
_SCALARS = (str, int, float, bool)


def is_pydantic(cls: Any) -> bool:
    return hasattr(cls, "model_validate") and hasattr(cls, "model_dump")


def _has_pydantic(declared: Any) -> bool:
    members = get_args(declared) if isinstance(declared, UnionType) else (declared,)
    return any(map(is_pydantic, members))


def _dumped(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=False, round_trip=True)


@lru_cache(maxsize=256)
def _adapter(declared: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(declared)


def _validated(data: Any, declared: Any) -> Any:
    return _adapter(declared).validate_json(json.dumps(data), by_alias=True, by_name=True)


def _scalar(data: Any, cls: type) -> Any:
    """A value that never fitted its annotation comes back as it was. JSON has made text of a number that is a key."""
    is_key = cls in (int, float) and isinstance(data, str)
    return data if cls in _SCALARS and not is_key else cls(data)


def _named_tuple(data: Any, cls: Any) -> Any:
    """The hook of cattrs can't read annotations that are text, as they are under `from __future__`."""
    hints = get_type_hints(cls)
    fields = zip(cls._fields, data, strict=True)
    return cls(*[json_converter().structure(value, hints.get(name, Any)) for name, value in fields])


@cache
def json_converter() -> Converter:
    converter = make_converter()
    for scalar in _SCALARS:
        converter.register_structure_hook(scalar, _scalar)
    converter.register_structure_hook_func(is_namedtuple, _named_tuple)
    converter.register_unstructure_hook_func(is_pydantic, _dumped)
    converter.register_structure_hook_func(_has_pydantic, _validated)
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
    """Raises `ValueError` if the data doesn't fit."""
    if declared is Any:
        return data
    try:
        value = json_converter().structure(data, declared)
    except Exception as error:
        name = getattr(declared, "__name__", declared)
        raise ValueError(f"The data doesn't fit {name}: {'; '.join(transform_error(error))}") from error
    return data if isinstance(data, str) and type(value) in (list, tuple, set) else value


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
