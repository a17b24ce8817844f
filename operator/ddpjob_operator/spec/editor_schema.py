"""A JSON Schema of a DDPJob manifest, for editors."""

from typing import Any

from ddpjob_operator.spec import crd, job


def editor_schema() -> crd.Schema:
    spec = _closed(crd.schema_of(job.JobSpec))
    spec["oneOf"] = [{"required": [entry]} for entry in ("script", "module", "command")]
    name = {"type": "string", "maxLength": job.MAX_NAME_LENGTH, "pattern": job.OBJECT_NAME}
    texts = {"type": "object", "additionalProperties": {"type": "string"}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": job.KIND,
        "type": "object",
        "additionalProperties": False,
        "required": ["apiVersion", "kind", "metadata", "spec"],
        "properties": {
            "apiVersion": {"const": job.API_VERSION},
            "kind": {"const": job.KIND},
            "metadata": {"type": "object", "properties": {"name": name, "labels": texts, "annotations": texts}},
            "spec": spec,
            "status": {"type": "object"},
        },
    }


def _closed(schema: crd.Schema) -> crd.Schema:
    """Kubernetes refuses unknown fields without being told to."""
    closed: dict[str, Any] = {key: value for key, value in schema.items() if not key.startswith("x-kubernetes")}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if "properties" in schema:
        closed["properties"] = {name: _closed(field) for name, field in schema["properties"].items()}
        closed["additionalProperties"] = False
    return closed
