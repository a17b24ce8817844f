"""Writes YAML that kubectl reads back as the same values."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

# PyYAML quotes what it would itself misread. kubectl also takes y, n, 1e-3, 0o7, 08 and 0X1F for more than text.
_MORE_THAN_TEXT = re.compile(r"[yYnN]|[-+.0-9][-+._0-9]*([eE][-+_0-9]*)?|[-+]?_*0_*[xXoObB][-+_0-9a-fA-F]*")
# Line breaks to a YAML parser, which only escapes keep as they are.
_RARE_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    is_quoted = _MORE_THAN_TEXT.fullmatch(text) or _RARE_BREAKS.search(text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_quoted else "|" if "\n" in text else None)


def _represent_list(dumper: yaml.SafeDumper, items: list[Any]) -> yaml.SequenceNode:
    in_one_line = all(isinstance(item, int) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=in_one_line)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)


def dump_yaml(objects: Iterable[Any]) -> str:
    """One document for each object, with its keys in their order and no line folded."""
    return yaml.dump_all(list(objects), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
