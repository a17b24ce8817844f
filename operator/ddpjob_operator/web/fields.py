"""Reads what the user has typed into a form or a URL."""

from collections.abc import Mapping

from ddpjob_operator.errors import Error


def whole_number(fields: Mapping[str, str], name: str) -> int:
    if not (text := fields.get(name, "")).isdecimal() or len(text) > 9:
        raise Error(f"{name} is {text!r}. Give a whole number")
    return int(text)
