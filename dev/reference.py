"""Writes the reference pages of the library and the client from their docstrings.

The pages are plain Markdown and are committed, so that they read the same with and without MkDocs. A public name or
argument that has no description is an error. With `--check`, so is a page that is out of date.
"""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

_PAGES = {
    "ddpjob": (
        "docs/library-reference.md",
        "# Library reference",
        "Everything that a training script can use after `import ddpjob`. For guides with examples, see\n"
        "[`ddpjob.protect`](protect.md) and [`ddpjob.init`](library.md).",
    ),
    "ddpjob_operator": (
        "docs/client-reference.md",
        "# Client reference",
        "Everything that a program can use after `import ddpjob_operator`, to start and steer jobs. For a guide with\n"
        "examples, see [the Python client](client.md).",
    ),
}
_NOTICE = "<!-- Written from the docstrings by `make generate`. Change those, and not this page. -->"
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
_WIDTH = 100
# Users receive these, and never call their constructors.
_MADE_BY_US = {"Guard", "Run", "Job", "JobFailed", "InvalidJob", "LogLine", "Result"}


class Undescribed(Exception):
    pass


def page(package: griffe.Module) -> str:
    _, title, opening = _PAGES[package.name]
    members = [_resolved(package[str(name)]) for name in package.exports or ()]
    members.sort(key=lambda member: (_is_error(member), member.is_class, not member.name.endswith("Client")))
    blocks: list[str] = []
    shown: dict[str, str] = {}
    for member in members:
        name = f"{package.name}.{member.name}"
        blocks += [
            f"## `{name}`",
            *(_class(member, name, shown) if isinstance(member, griffe.Class) else _entry(member, name)),
        ]
    return "\n\n".join([f"{_NOTICE}\n{title}", opening, *blocks]) + "\n"


def _resolved(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def _is_error(member: griffe.Object) -> bool:
    return isinstance(member, griffe.Class) and any(
        "Exception" in map(str, each.bases) for each in (member, *member.mro())
    )


def _entry(member: griffe.Object, name: str) -> Iterator[str]:
    if isinstance(member, griffe.Function):
        yield from _callable(member, name, _sections(member))
    elif isinstance(member, griffe.Attribute):
        if member.annotation:
            yield f"Type: `{member.annotation}`"
        yield from _prose(_sections(member))


def _class(cls: griffe.Class, name: str, shown: dict[str, str]) -> Iterator[str]:
    """`shown` has the class under which each member first stood, so that one that two classes inherit stands once."""
    members = {key: _resolved(each) for key, each in cls.all_members.items()}
    sections, constructor = _sections(cls), members.get("__init__")
    if isinstance(constructor, griffe.Function) and constructor.docstring:
        sections += _sections(constructor)
    if isinstance(constructor, griffe.Function) and cls.name not in _MADE_BY_US:
        yield from _callable(constructor, name, sections)
    else:
        yield from _prose(sections)
    for section in sections:
        if isinstance(section, griffe.DocstringSectionAttributes):
            for attribute in section.value:
                yield from (f"### `{cls.name}.{attribute.name}`", attribute.description)
    public = [each for key, each in members.items() if not key.startswith("_") or key == "__call__"]
    if shared := sorted(f"`{shown[each.path]}.{each.name}`" for each in public if each.path in shown):
        yield textwrap.fill(f"It shares these members, which are described above: {', '.join(shared)}.", 120)
    for member in sorted(public, key=lambda each: (each.is_function, each.name)):
        if shown.setdefault(member.path, cls.name) == cls.name:
            yield f"### `{cls.name}.{member.name}`"
            yield from _entry(member, f"{cls.name}.{member.name}")


def _callable(function: griffe.Function, name: str, sections: list[griffe.DocstringSection]) -> Iterator[str]:
    parameters = [each for each in function.parameters if each.name not in ("self", "cls")]
    yield f"```py\n{_signature(function, name, parameters)}\n```"
    yield from _prose([each for each in sections if isinstance(each, griffe.DocstringSectionText)])
    described, rows = _described(sections), []
    for parameter in parameters:
        if keys := _keys_of(parameter):
            rows += [(key.name, key.annotation, "\n".join(_prose(_sections(key)))) for key in keys]
        elif described.get(parameter.name):
            rows.append((_starred(parameter), parameter.annotation, described[parameter.name]))
        else:
            raise Undescribed(f"the argument {parameter.name} of {function.path}")
    if rows:
        lines = (f"| `{argument}` | {_cell(f'`{kind}`')} | {_cell(text)} |" for argument, kind, text in rows)
        yield "\n".join(["| Argument | Type | Meaning |", "|---|---|---|", *lines])
    yield from _prose([each for each in sections if not isinstance(each, griffe.DocstringSectionText)])


def _signature(function: griffe.Function, name: str, parameters: list[griffe.Parameter]) -> str:
    words = [_starred(each) + _default_of(each) for each in parameters]
    kinds = [each.kind for each in parameters]
    if griffe.ParameterKind.keyword_only in kinds and griffe.ParameterKind.var_positional not in kinds:
        words.insert(kinds.index(griffe.ParameterKind.keyword_only), "*")
    result = "" if function.name == "__init__" else f" -> {function.returns}".replace("builtins.", "")
    line = f"{name}({', '.join(words)}){result}"
    return line if len(line) <= _WIDTH else "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){result}"])


def _default_of(parameter: griffe.Parameter) -> str:
    if not parameter.default or parameter.kind in _STARS:
        return ""
    return "=..." if str(parameter.default).startswith("_") else f"={parameter.default}"


def _starred(parameter: griffe.Parameter) -> str:
    return (_STARS.get(parameter.kind, "") if parameter.kind else "") + parameter.name


def _keys_of(parameter: griffe.Parameter) -> list[griffe.Attribute]:
    """The arguments that `**options: Unpack[SomeTypedDict]` stands for."""
    annotation = parameter.annotation
    if not (isinstance(annotation, griffe.ExprSubscript) and str(annotation.left) == "Unpack" and parameter.function):
        return []
    assert isinstance(annotation.slice, griffe.Expr)
    options = parameter.function.modules_collection[annotation.slice.canonical_path]
    return [key for key in map(_resolved, options.all_members.values()) if isinstance(key, griffe.Attribute)]


def _sections(member: griffe.Object) -> list[griffe.DocstringSection]:
    if not member.docstring:
        raise Undescribed(member.path)
    return member.docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False)


def _described(sections: list[griffe.DocstringSection]) -> dict[str, str]:
    lists = [each.value for each in sections if isinstance(each, griffe.DocstringSectionParameters)]
    return {argument.name.lstrip("*"): argument.description for arguments in lists for argument in arguments}


def _prose(sections: list[griffe.DocstringSection]) -> Iterator[str]:
    for section in sections:
        if isinstance(section, griffe.DocstringSectionText):
            yield section.value
        elif isinstance(section, griffe.DocstringSectionReturns | griffe.DocstringSectionYields):
            yield from (f"**{section.kind.value.title()}:** {each.description}" for each in section.value)
        elif isinstance(section, griffe.DocstringSectionRaises):
            yield from (f"**Raises `{each.annotation}`:** {each.description}" for each in section.value)
        elif not isinstance(section, griffe.DocstringSectionParameters | griffe.DocstringSectionAttributes):
            raise Undescribed(f"a section of the kind {section.kind.value}, which this page cannot show,")


def _cell(text: str) -> str:
    # GitHub and MkDocs disagree on how to escape a bar inside code in a table.
    pieces = " ".join(text.split()).split("`")
    return "`".join(piece.replace(" | ", "` or `") if index % 2 else piece for index, piece in enumerate(pieces))


def main() -> None:
    loader = griffe.GriffeLoader(search_paths=["trainer", "operator"], allow_inspection=False)
    for name, (file, *_) in _PAGES.items():
        package, path = loader.load(name), Path(file)
        assert isinstance(package, griffe.Module)
        try:
            text = page(package)
        except Undescribed as missing:
            sys.exit(f"{missing} needs a description in its docstring")
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"out of date: {path}. Run `make generate`.")


if __name__ == "__main__":
    main()
