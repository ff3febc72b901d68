"""What a callable takes from its caller, seen through the decorators around it."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from types import CodeType, MethodType
from typing import Any

import msgspec

_ANYTHING = Signature([Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)])
_PASS_ALL_ON = (staticmethod, type(functools.cache(len)))
# From Python 3.14, a signature evaluates the annotations, and some names exist only for type checkers.
_LAZILY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _LAZILY["annotation_format"] = annotationlib.Format.FORWARDREF


@dataclass(frozen=True)
class CallShape:
    signature: Signature
    body: Any  # The innermost callable, whose module gives the annotations their meaning.
    is_wrapped: bool = False  # A wrapper can tell a positional argument from a keyword.
    is_known: bool = True  # If not, a wrapper may add, drop or supply any argument, and `signature` is a guess.
    may_convert: bool = False  # A wrapper may take other types than the annotations name.
    never_runs: bool = False  # A wrapper throws away the coroutine or generator of the body.


class Parameters(msgspec.Struct, frozen=True):
    """The names of the arguments that a job accepts (None if it accepts any), and of those that it requires."""

    accepted: frozenset[str] | None = None
    required: frozenset[str] = frozenset()

    @classmethod
    def of(cls, shape: CallShape) -> "Parameters":
        if not shape.is_known:
            return cls()
        every = shape.signature.parameters.values()
        required = (p.name for p in every if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        return cls(None if takes_any else frozenset(p.name for p in every), frozenset(required))

    def fits(self, names: Collection[str]) -> bool:
        """Whether the job can be called with a stored arguments object that has these keys."""
        return self.required.issubset(names) and (self.accepted is None or self.accepted.issuperset(names))


@dataclass(frozen=True)
class _Forwarding:
    """A wrapper's call `function(*leading, *args, **keywords, **kwargs)`."""

    leading: tuple[str | None, ...]  # Each is the name of a variable, or None for another expression.
    keywords: frozenset[str]
    is_untouched: bool  # The wrapper passes on its `args` and `kwargs` as it got them.


def own_signature(target: Any) -> Signature:
    try:
        return inspect.signature(target, follow_wrapped=False, **_LAZILY)
    except ValueError:  # Some callables that are written in C state none.
        return _ANYTHING


def positional_names(signature: Signature) -> list[str]:
    return [p.name for p in signature.parameters.values() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def is_lazy(function: Any) -> bool:
    """Whether a call gives a generator, and so runs nothing."""
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def shape_of(target: Any) -> CallShape:
    if isinstance(target, functools.partial):
        return _with_given(shape_of(target.func), len(target.args), target.keywords)
    if inspect.ismethod(target):
        return _with_given(shape_of(target.__func__), 1, ())
    if inspect.isclass(target):
        if hasattr(target.__init__, "__wrapped__"):
            return shape_of(MethodType(target.__init__, target))
        return CallShape(own_signature(target), target.__init__)
    if hasattr(target, "__wrapped__"):
        return _wrapper_shape(target, replace(shape_of(target.__wrapped__), is_wrapped=True))
    if inspect.ismethod(call := target.__call__) and not hasattr(target, "__signature__"):
        return shape_of(call)
    # A wrapper without `functools.wraps` has its function only among its variables.
    is_open = inspect.isfunction(target) and target.__code__.co_flags & inspect.CO_VARARGS
    enclosed = _closure(target).values() if is_open else ()
    return CallShape(own_signature(target), target, never_runs=any(_throws_away(target, one) for one in enclosed))


def _throws_away(wrapper: Any, function: Any) -> bool:
    """Whether a wrapper drops the coroutine or generator that it gets from the function."""
    if not (inspect.iscoroutinefunction(function) or is_lazy(function)):
        return False
    return _read(wrapper.__code__, _names_for(wrapper, function))[1]


def _wrapper_shape(wrapper: Any, inner: CallShape) -> CallShape:
    if isinstance(wrapper, _PASS_ALL_ON) or getattr(type(wrapper), "passes_all_on", False):
        return inner
    stated = getattr(wrapper, "__signature__", None)
    if isinstance(stated, Signature) and stated is not getattr(wrapper.__wrapped__, "__signature__", None):
        return replace(inner, signature=stated)
    forwarding, wrapped = None, wrapper.__wrapped__
    if inspect.isfunction(wrapper):
        forwarding = _read(wrapper.__code__, _names_for(wrapper, wrapped))[0]
        inner = replace(inner, never_runs=inner.never_runs or _throws_away(wrapper, wrapped))
    own = _code_signature(wrapper)
    ours, theirs = positional_names(own), positional_names(inner.signature)
    kinds = {p.kind for p in own.parameters.values()}
    if not kinds & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}:
        renamed = dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}
        return replace(inner, signature=_annotated(own, inner.signature, renamed), is_known=True, may_convert=True)
    if forwarding is None:
        return replace(inner, is_known=False, may_convert=True)
    supplied = len(forwarding.leading) - len(ours)
    if supplied < 0:  # The wrapper keeps its first arguments for itself.
        kept = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ours[:-supplied] if name not in theirs]
        rest = [p for p in inner.signature.parameters.values() if p.name not in {one.name for one in kept}]
        return replace(inner, signature=Signature([*kept, *rest]), is_known=False, may_convert=True)
    shape = _with_given(inner, supplied, forwarding.keywords, hide=True)
    is_known = (
        forwarding.is_untouched
        and Parameter.KEYWORD_ONLY not in kinds
        and not wrapper.__defaults__
        and ours == list(forwarding.leading[supplied:]) == positional_names(shape.signature)[: len(ours)]
    )
    return shape if is_known else replace(shape, is_known=False, may_convert=True)


def _code_signature(wrapper: Any) -> Signature:
    """The wrapper's real parameters: `functools.wraps` also copies a `__signature__` that is not its own."""
    if not inspect.isfunction(wrapper):
        return own_signature(wrapper.__call__) if inspect.ismethod(wrapper.__call__) else _ANYTHING
    bare = type(wrapper)(wrapper.__code__, {}, None, wrapper.__defaults__, wrapper.__closure__)
    bare.__kwdefaults__ = wrapper.__kwdefaults__
    return own_signature(bare)


def _annotated(own: Signature, inner: Signature, renamed: dict[str, str]) -> Signature:
    def annotation(name: str) -> Any:
        twin = inner.parameters.get(name) or inner.parameters.get(renamed.get(name, ""))
        return twin.annotation if twin else Parameter.empty

    return own.replace(parameters=[p.replace(annotation=annotation(p.name)) for p in own.parameters.values()])


def _with_given(shape: CallShape, count: int, keywords: Collection[str], hide: bool = False) -> CallShape:
    """The shape that is left when the first `count` arguments and these keywords are given.

    A caller can override the keyword of a partial. With `hide`, it cannot.
    """

    def stand_in() -> None: ...

    stand_in.__signature__ = shape.signature  # type: ignore[attr-defined]
    given: Callable[..., Any] = functools.partial(stand_in, *[None] * count, **dict.fromkeys(keywords, ...))
    try:
        left = inspect.signature(given).parameters.values()
    except ValueError:
        return replace(shape, is_known=False)
    return replace(shape, signature=Signature([p for p in left if not (hide and p.name in keywords)]))


def _names_for(wrapper: Any, wrapped: Any) -> frozenset[str]:
    """The variables through which a wrapper reaches the function that it wraps."""
    return frozenset(name for name, value in _closure(wrapper).items() if value is wrapped)


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return found


@functools.cache
def _read(code: CodeType, names: frozenset[str]) -> tuple[_Forwarding | None, bool]:
    """How a wrapper calls its function, if its source shows one way, and whether it always drops the result."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None, False
    if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) or function.name != code.co_name:
        return None, False
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    uses = [(v, parents[v]) for v in variables if v.id in names and not isinstance(parents[v], ast.Attribute)]
    calls = [call for variable, call in uses if isinstance(call, ast.Call) and call.func is variable]
    spreads = [node for node in nodes if isinstance(node, ast.Starred) and isinstance(parents[node], ast.Call)]
    if not calls or any(parents[spread] not in calls for spread in spreads):
        return None, False
    rest, extra = (getattr(one, "arg", None) for one in (function.args.vararg, function.args.kwarg))
    own = {rest, extra, *(one.arg for one in function.args.args)}
    is_untouched = not any(isinstance(node, ast.arg) and node.arg in own for node in nodes) and all(
        isinstance(v.ctx, ast.Load) and (v.id != extra or _only_reads(parents[v])) for v in variables if v.id in own
    )
    ways = {_forwarding(call, rest, extra, is_untouched) for call in calls}
    drops_result = len(calls) == len(uses) and all(isinstance(parents[call], ast.Expr) for call in calls)
    return ways.pop() if len(ways) == 1 else None, drops_result


def _only_reads(use: ast.AST) -> bool:
    """Whether this use of a dict leaves it as it is."""
    if isinstance(use, ast.Attribute):
        return use.attr in ("get", "items", "keys", "values")
    if isinstance(use, ast.Subscript):
        return isinstance(use.ctx, ast.Load)
    return isinstance(use, ast.Compare | ast.FormattedValue) or (isinstance(use, ast.keyword) and use.arg is None)


def _forwarding(call: ast.Call, rest: str | None, extra: str | None, is_untouched: bool) -> _Forwarding | None:
    starred = [one for one in call.args if isinstance(one, ast.Starred)]
    if not starred or starred != call.args[-1:] or ast.unparse(starred[0].value) != rest:
        return None
    return _Forwarding(
        tuple(getattr(one, "id", None) for one in call.args[:-1]),
        frozenset(one.arg for one in call.keywords if one.arg),
        is_untouched and [ast.unparse(one.value) for one in call.keywords if one.arg is None] == [extra],
    )
