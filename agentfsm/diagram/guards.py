"""What a reviewer is shown of a guard: its description, its code, and the constants and functions that it reads.

The text comes from the source, so it is the same under every Python version, however the file is formatted. Nothing of
the guard is run. A string that it reads from outside its own code could be a secret, so that shows as a digest.
"""

import ast
import copy
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Set
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, lru_cache, partial
from numbers import Number
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NoReturn

from attrs import frozen

from agentfsm.machine.definition import Definition, Guard
from agentfsm.machine.signatures import signature_of
from agentfsm.machine.validation import InvalidDefinition

_Function = ast.FunctionDef | ast.Lambda
_LONGEST_VALUE = 200
_ABSENT = sentinel("_ABSENT")


@frozen
class ExportedGuard:
    """A guard as a JSON export has it. `code` is `None` if the export is older than that field."""

    name: str
    description: str
    code: tuple[str, ...] | None

    def __call__(self, facts: Any) -> NoReturn:
        raise InvalidDefinition(f"The guard {self.name!r} came from JSON, and can't run. Use the Python definition.")


def description(guard: Guard) -> str:
    """The first paragraph of its docstring, on one line."""
    if isinstance(guard, ExportedGuard):
        return guard.description
    text = guard.__doc__ if inspect.isroutine(guard) else None
    return " ".join(inspect.cleandoc(text or "").split("\n\n")[0].split())


def code_of(guard: Guard) -> tuple[str, ...] | None:
    """The lines of the guard and of the project's functions that it calls, then `NAME = value` for what they read."""
    if isinstance(guard, ExportedGuard):
        return guard.code
    reader = _Reader(_package(inspect.unwrap(guard)))
    value = reader.value(guard)
    return (*reader.lines, *([] if isinstance(guard, FunctionType | MethodType) and reader.lines else [value]))


def code_digest(definition: Definition) -> str:
    """Changes with the code of any guard. Empty, if there is none."""
    return _digest(repr([code_of(guard) for guard in definition.guards.values()])) if definition.guards else ""


class _Reader:
    """Follows what one guard reads, through the project's own functions and objects but not into libraries."""

    def __init__(self, package: str) -> None:
        self.lines: list[str] = []
        self._package = package
        self._seen: dict[object, object] = {}
        """By identity. It keeps each value alive, so that no other gets its id."""

    def value(self, value: Any) -> str:
        """The value in one line. The code of any function in it is added to `lines`."""
        if isinstance(value, Enum):
            return f"{value.name}({self.value(value.value)})"
        if value is None or isinstance(value, Number | date | time | timedelta | range):
            return str(value)
        if isinstance(value, str | bytes | PurePath):
            return f"<text {_digest(ascii(value))}>"
        if isinstance(value, re.Pattern):
            return f"<pattern {_digest(ascii((value.pattern, value.flags)))}>"
        function, bound = (value.__func__, value.__self__) if isinstance(value, MethodType) else (value, _ABSENT)
        if (key := (id(function), id(bound))) in self._seen:
            return "..."
        self._seen[key] = value
        if isinstance(function, FunctionType) and self._is_own(function):
            self._function(function, bound)
            return function.__name__
        return self._compound(value)

    def _compound(self, value: Any) -> str:
        # Not any mapping: `os.environ` differs between machines.
        if isinstance(value, dict | frozendict | MappingProxyType):
            return f"{{{', '.join(f'{self.value(key)}: {self.value(item)}' for key, item in value.items())}}}"
        if isinstance(value, Set):
            return f"{{{', '.join(sorted(map(self.value, value)))}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, partial):
            keywords = (f"{name}={self.value(item)}" for name, item in value.keywords.items())
            return f"{self.value(value.func)}({', '.join([*map(self.value, value.args), *keywords])})"
        if (wrapped := _attribute(value, "__wrapped__")) is not _ABSENT:
            return self.value(wrapped)
        if inspect.isbuiltin(value) and not inspect.ismodule(value.__self__):
            return f"{self.value(value.__self__)}.{value.__name__}"
        if isinstance(value, attrgetter | itemgetter | methodcaller):
            return repr(value)
        if inspect.isclass(value) and self._is_own(value):
            for name in (name for name in vars(value) if name in ("__init__", "__call__") or name[0] != "_"):
                self._read([value.__name__, name], value)
        if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            return str(value.__name__)
        if not (isinstance(value, SimpleNamespace) or self._is_own(type(value))):
            return f"<{type(value).__name__}>"
        if callable(value):
            self.value(value.__call__)
        names = dict.fromkeys([*getattr(value, "__dict__", ()), *getattr(value, "__match_args__", ())])
        fields = (f"{name}={self.value(_attribute(value, name))}" for name in names)
        return f"{type(value).__name__}({', '.join(fields)})"

    def _function(self, function: FunctionType, bound: object) -> None:
        code = function.__code__
        scope = {**function.__globals__, **dict.fromkeys((*code.co_varnames, *code.co_cellvars), _ABSENT)}
        scope |= inspect.getclosurevars(function).nonlocals
        parameters = signature_of(function, follow_wrapped=False).parameters.values()
        scope |= {each.name: each.default for each in parameters if each.default is not each.empty}
        if bound is not _ABSENT and code.co_argcount:
            scope[code.co_varnames[0]] = bound
        if found := _source(code):
            node, text = found
            paths = list(_paths(node))
            self.lines += ast.unparse(_AsWritten(text).visit(node)).splitlines()
        else:
            self.lines.append(f"{code.co_name}: <bytecode {_digest(repr(_compiled(code)))}>")
            paths = [[name] for name in (*code.co_varnames, *code.co_freevars, *code.co_names)]
        for path in paths:
            self._read(path, scope.get(path[0], _ABSENT))

    def _read(self, path: list[str], value: Any) -> None:
        """Goes as far along `config.limits.refund` as leads to a value, and not to a built-in method such as `get`."""
        name = path[0]
        for attribute in path[1:] if value is not _ABSENT else ():
            inner = _attribute(value, attribute)
            if inner is _ABSENT or inspect.isbuiltin(inner):
                break
            name, value = f"{name}.{attribute}", inner
        if value is _ABSENT or inspect.ismodule(value) or (text := self.value(value)) == "...":
            return
        line = f"{name} = {text if len(text) <= _LONGEST_VALUE else f'<value {_digest(text)}>'}"
        if text != name.rpartition(".")[2] and line not in self.lines:
            self.lines.append(line)

    def _is_own(self, value: FunctionType | type) -> bool:
        """Whether it is the project's code. A library's would change with each upgrade."""
        package = _package(value)
        if package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or not (package == "agentfsm" or "-packages" in file)


def _package(value: Any) -> str:
    """For a function, by where its code is, since `functools.wraps` gives it the module of another."""
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0]


def _attribute(holder: Any, name: str) -> Any:
    """A property gives its function, which is read and not called."""
    found = inspect.getattr_static(holder, name, _ABSENT)
    if isinstance(found, property | cached_property):
        getter = found.fget if isinstance(found, property) else found.func
        return MethodType(getter, holder) if getter else _ABSENT
    return found if found is _ABSENT else getattr(holder, name, _ABSENT)


def _paths(node: ast.AST) -> Iterator[list[str]]:
    """Each name that the code reads, with the attributes that follow it."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield [node.id, *attributes]
    for child in ast.iter_child_nodes(node):
        yield from _paths(child)


def _source(code: CodeType) -> tuple[_Function, str] | None:
    """A copy of the function's syntax tree, and the text of its file."""
    try:
        text = "".join(inspect.findsource(code)[0])
        functions = _functions(text)
    except OSError, SyntaxError:  # It was typed at a prompt, or made by `exec`.
        return None
    # Several lambdas may share a line. Ours is the innermost whose body holds all of our instructions.
    spans = [((line, start), (last, end)) for line, last, start, end in code.co_positions() if start or end]
    for node in reversed(functions):
        if isinstance(node, ast.FunctionDef):
            line = (node.decorator_list[0] if node.decorator_list else node).lineno
            found = (node.name, line) == (code.co_name, code.co_firstlineno)
        else:
            first, last = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
            inside = all(first <= start and end <= last for start, end in spans)
            found = inside and (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
        if found:
            return _bare(copy.deepcopy(node)), text
    return None


@lru_cache(maxsize=8)
def _functions(text: str) -> list[_Function]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, _Function)]


class _AsWritten(ast.NodeTransformer):
    """Python versions quote an f-string differently when they write it out, so this keeps its own spelling."""

    def __init__(self, text: str) -> None:
        self._text = text

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return ast.Name(ast.get_source_segment(self._text, node) or "")


def _bare(function: _Function) -> _Function:
    """Without its docstring, annotations and decorators, none of which is run by a call to this function."""
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.annotation = None
    if isinstance(function, ast.FunctionDef):
        function.decorator_list, function.returns = [], None
        function.body = function.body[ast.get_docstring(function) is not None :] or [ast.Pass()]
    return function


def _compiled(code: CodeType) -> object:
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
    return code.co_code, code.co_names, [_compiled(each) if isinstance(each, CodeType) else each for each in constants]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
