"""Writes docs/reference/api/ from docs/public_names.toml and the docstrings. `make docs` runs it.

Griffe reads the source without importing it. This file only lays out what it finds, as Markdown that reads well both in
the repository and on the site. It stops at a public name with no docstring, and at a type that no page describes.
"""

import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs/reference/api"
PAGES = tomllib.loads((ROOT / "docs/public_names.toml").read_text())
PACKAGE = griffe.load("workhorse", search_paths=[ROOT], resolve_aliases=True)
NOTE = "<!-- `make docs` writes this page from the docstrings. Change those, or docs/public_names.toml. -->"
WIDTH = 88  # A longer signature gets a line for each parameter.

# Each public name's page and settings, by its full path.
LISTED = {f"workhorse.{path}": (page, entry) for page, about in PAGES.items() for path, entry in about["names"].items()}
faults: list[str] = []


def title_of(thing: griffe.Object) -> str:
    return LISTED[thing.path][1].get("title", thing.name)


def link_to(thing: griffe.Object, label: str | None = None) -> str:
    anchor = re.sub(r"\W", "", title_of(thing)).lower()
    return f"[`{label or thing.name}`]({LISTED[thing.path][0]}.md#{anchor})"


def description(thing: griffe.Object) -> str:
    if not thing.docstring:
        faults.append(f"{thing.path} has no docstring")
    return thing.docstring.value if thing.docstring else ""


def named_in(expression: str | griffe.Expr | None) -> Iterator[griffe.Object]:
    """Yields the objects of Workhorse's that an annotation or a default names."""
    for part in expression.iterate(flat=True) if isinstance(expression, griffe.Expr) else ():
        if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("workhorse."):
            found = PACKAGE[re.sub(r"^workhorse\.|\.(kw)?args$", "", part.canonical_path)]  # `P.args` is part of `P`.
            if not found.is_alias or found.target_path.startswith("workhorse."):
                yield found.final_target if found.is_alias else found


def types_in(expressions: Iterable[str | griffe.Expr | None], user: griffe.Object) -> list[griffe.Object]:
    found = {one.path: one for expression in expressions for one in named_in(expression)}
    for path, one in found.items():
        is_variable = str(getattr(one, "value", "")).startswith(("TypeVar(", "ParamSpec("))
        if path not in LISTED and not is_variable:
            faults.append(f"{user.path} has the type {path}, which is not in docs/public_names.toml")
    return [one for path, one in found.items() if path in LISTED]


def code(expression: str | griffe.Expr | None) -> str:
    return str(expression).replace("builtins.", "").replace("'", '"')


def value_of(default: str | griffe.Expr) -> str:
    """Returns a default as users would write it. They do not know the names of our constants."""
    for constant in named_in(default) if isinstance(default, griffe.ExprName) else ():
        return value_of(constant.value)
    if isinstance(default, griffe.ExprTuple):
        return f"({', '.join(map(value_of, default.elements))}{',' * (len(default.elements) == 1)})"
    return code(default)


def parameters_of(function: griffe.Function) -> Iterator[str]:
    Kind = griffe.ParameterKind
    given, before = [one for one in function.parameters if one.name not in ("self", "cls")], None
    for one in given:
        if before is Kind.positional_only and one.kind is not before:
            yield "/"
        if one.kind is Kind.keyword_only and before not in (Kind.keyword_only, Kind.var_positional):
            yield "*"
        stars = {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(one.kind, "")
        default = "" if one.default is None or stars else f" = {value_of(one.default)}"
        yield f"{stars}{one.name}: {code(one.annotation)}{default}"
        before = one.kind


def signature(function: griffe.Function, name: str) -> str:
    start = f"{'await ' * ('async' in function.labels)}{name}("
    end = ")" if function.name == "__init__" else f") -> {code(function.returns)}"
    parameters = list(parameters_of(function))
    line = start + ", ".join(parameters) + end
    return line if len(line) <= WIDTH else "\n".join([start, *(f"    {one}," for one in parameters), end])


def call_blocks(function: griffe.Function, name: str, text: str) -> Iterator[str]:
    # An overload that narrows `self` is there for type checkers alone.
    forms = [one for one in function.overloads or () if not one.parameters[0].annotation] or [function]
    yield "```py\n" + "\n".join(signature(form, name) for form in forms) + "\n```"
    yield text
    annotations = [one.annotation for form in forms for one in form.parameters] + [form.returns for form in forms]
    if types := types_in(annotations, function):
        yield f"Types: {', '.join(map(link_to, types))}."


def table(fields: list[griffe.Attribute], prefix: str) -> str:
    rows = ["| Name | Type | Meaning |", "|---|---|---|"]
    for field in fields:
        kind = code(field.annotation or "").replace("|", "\\|")
        kind = kind and f"`{kind}`"
        for one in types_in([field.annotation], field):
            kind = re.sub(rf"\b{one.name}\b", f"`{link_to(one)}`", kind)
        # A link divides the type's code span. What is left between links may be empty, or begin with a space.
        kind = re.sub(r"\)` ", ") `", kind.replace("``", ""))
        rows.append(f"| `{prefix}{field.name}` | {kind} | {' '.join(description(field).split())} |")
    return "\n".join(rows)


def class_blocks(kind: griffe.Class, entry: dict[str, Any]) -> Iterator[str]:
    inner = entry.get("inner", [])
    is_keywords = any("TypedDict" in map(str, one.bases) for one in (kind, *kind.mro()))
    # What a base with a section of its own has is not said again. But a table of keywords is whole.
    bases = [] if is_keywords else [one for one in kind.mro() if one.path in LISTED]
    members = {}
    for owner in (*reversed(kind.mro()), kind):
        members |= {} if any(owner in (base, *base.mro()) for base in bases) else owner.members
    shown = [one for name, one in members.items() if name[0] != "_" and name not in inner and "*" not in inner]

    if entry.get("made"):
        yield from call_blocks(members["__init__"], kind.name, description(kind))
    else:
        yield description(kind)
    if bases:
        others = [f"`{one}`" for one in kind.bases if str(one).endswith("Error") and not any(named_in(one))]
        yield f"It is a subclass of {' and '.join([link_to(bases[0]), *others])}."
    prefix = "" if is_keywords else entry.get("prefix", kind.name) + "."
    if fields := [one for one in shown if one.is_attribute]:
        yield table(fields, prefix)
    for method in (one for one in shown if one.is_function):
        yield f"### `{prefix}{method.name}`"
        yield from call_blocks(method, prefix + method.name, description(method))


def section(thing: griffe.Object, entry: dict[str, Any]) -> Iterator[str]:
    yield f"## `{title_of(thing)}`"
    if thing.is_class:
        yield from class_blocks(thing, entry)
    elif thing.is_function:
        yield from call_blocks(thing, thing.name, description(thing))
    else:
        if thing.name[0].isupper():  # It is the alias of a type.
            yield f"```py\n{thing.name} = {code(thing.value)}\n```"
        yield description(thing)


def contents(about: dict[str, Any]) -> str:
    things = [PACKAGE[path] for path in about["names"]]
    return " ·\n".join(link_to(thing, title_of(thing)) for thing in things)


def page(about: dict[str, Any]) -> Iterator[str]:
    yield from (f"# {about['title']}", about["intro"], contents(about))
    for path, entry in about["names"].items():
        yield from section(PACKAGE[path], entry)


def index() -> Iterator[str]:
    yield "# Python API"
    yield "Every public name, with its signature. What is not here is internal, and may change in any version."
    for name, about in PAGES.items():
        yield from (f"## [{about['title']}]({name}.md)", about["intro"], contents(about))
    yield "## What to import"
    yield "These come from `workhorse` itself:"
    yield " ·\n".join(link_to(PACKAGE[name].final_target) for name in PACKAGE.exports)
    yield "`Sandbox` comes from `workhorse.testing`. The other types only describe what you give and get."


def main() -> None:
    pages = {name: page(about) for name, about in PAGES.items()} | {"index": index()}
    texts = {name: "\n\n".join([NOTE, *blocks]) + "\n" for name, blocks in pages.items()}
    if faults:
        sys.exit("\n".join(dict.fromkeys(faults)))
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in texts.items():
        (FOLDER / f"{name}.md").write_text(text)


if __name__ == "__main__":
    main()
