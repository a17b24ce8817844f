"""Writes the files that are generated from the models, or with --check says which are out of date.

Run it from the repository's root, as `make generate` does.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from ddpjob_operator.spec import crd, job
from ddpjob_operator.spec.editor_schema import editor_schema

_NOTICE = "Generated from operator/ddpjob_operator/spec by `make generate`. Do not edit."
_LIMITS = {
    "minimum": "from {}",
    "maximum": "up to {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
}


def _rows(schema: crd.Schema, prefix: str = "") -> Iterator[str]:
    for name, field in schema["properties"].items():
        inner, path = field.get("items", field), prefix + name
        kind = f"list of {inner['type']}s" if "items" in field else field["type"]
        limits = [text.format(field[key]) for key, text in _LIMITS.items() if field.get(key, 2**31 - 1) != 2**31 - 1]
        default = f"`{json.dumps(field['default'])}`" if field.get("default") not in (None, {}, []) else ""
        description = field["description"].replace("<", "&lt;").replace("*", r"\*")
        yield f"| `{path}` | {', '.join([kind, *limits])} | {default} | {description} |"
        if "properties" in inner and not description.startswith("The operator's own"):
            yield from _rows(inner, path + ("[]." if "items" in field else "."))


def _reference() -> str:
    sections = crd.resource_schema()["properties"]
    head = ["| Field | Type | Default | Meaning |", "|---|---|---|---|"]
    mutable = ", ".join(f"`{name}`" for name in job.MUTABLE_FIELDS)
    lines = [
        f"<!-- {_NOTICE} -->",
        "# DDPJob fields",
        "",
        f"`apiVersion: {job.API_VERSION}`, `kind: {job.KIND}`. `kubectl explain ddpjob.spec` shows the same text.",
        f"A name has up to {job.MAX_NAME_LENGTH} characters. Once a job exists, only {mutable} may change.",
        *("", "## spec", "", *head, *_rows(sections["spec"])),
        *("", "## status", "", *head, *_rows(sections["status"])),
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    files = {
        Path("charts/ddpjob/templates/crd.yaml"): f"# {_NOTICE}\n"
        + yaml.safe_dump(crd.definition(), sort_keys=False, width=120),
        Path("docs/fields.md"): _reference(),
        Path("docs/ddpjob.schema.json"): json.dumps(editor_schema(), indent=2) + "\n",
    }
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date: {', '.join(map(str, stale))}. Run `make generate`.")
    for path in stale:
        path.write_text(files[path])


if __name__ == "__main__":
    main()
