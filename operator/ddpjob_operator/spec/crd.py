"""Builds the DDPJob's CustomResourceDefinition from the models in `job.py` and `status.py`."""

from typing import Any

from pydantic import BaseModel

from ddpjob_operator.spec import job
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import JobStatus

Schema = dict[str, Any]

NAME_MESSAGE = f"a job's name can have {job.MAX_NAME_LENGTH} characters at most, since it labels its pods"
_KEPT = ("type", "format", "description", "default", "enum", "pattern", "required")
_BOUNDS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")


def schema_of(model: type[BaseModel]) -> Schema:
    """Structural, as Kubernetes demands: no references, and no union with null."""
    whole = model.model_json_schema()

    def convert(node: Schema) -> Schema:
        if "anyOf" in node:
            node = {**node["anyOf"][0], **node}
        if "$ref" in node:
            node = {**whole["$defs"][node["$ref"].rpartition("/")[2]], **node}
        schema = {key: node[key] for key in _KEPT + _BOUNDS if node.get(key) is not None}
        if "description" in schema:
            schema["description"] = " ".join(schema["description"].split())
        if "items" in node:
            schema["items"] = convert(node["items"])
        if "properties" in node:
            schema["properties"] = {name: convert(field) for name, field in node["properties"].items()}
            if "default" in schema:
                schema["default"] = node.get("x-default", {})  # the fields' own defaults then apply
        elif isinstance(node.get("additionalProperties"), dict):
            schema["additionalProperties"] = convert(node["additionalProperties"])
        elif node["type"] == "object":
            schema["x-kubernetes-preserve-unknown-fields"] = True
        return schema

    return convert(whole)


def _spec_schema() -> Schema:
    schema = schema_of(JobSpec)
    rules = [
        {"rule": rule.cel, "message": rule.message, **({"fieldPath": f".{rule.field}"} if rule.field else {})}
        for rule in job.RULES
    ]
    fixed = [
        {
            "rule": f"has(self.{name}) ? has(oldSelf.{name}) && self.{name} == oldSelf.{name} : !has(oldSelf.{name})",
            "message": f"is fixed once the job exists: delete the job and apply it again. "
            f"Only {', '.join(job.MUTABLE_FIELDS)} may change",
            "fieldPath": f".{name}",
            "reason": "FieldValueForbidden",
        }
        for name in schema["properties"]
        if name not in job.MUTABLE_FIELDS
    ]
    return {
        "description": "What to run, and how to keep it running.",
        **schema,
        "x-kubernetes-validations": rules + fixed,
    }


def _without_defaults(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: _without_defaults(value) for key, value in schema.items() if key != "default"}


def resource_schema() -> Schema:
    status = {"description": "What the job is doing.", **_without_defaults(schema_of(JobStatus))}
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    return {
        "description": "A PyTorch data-parallel training job.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": _spec_schema(), "status": status},
        "x-kubernetes-validations": [
            {"rule": f"self.metadata.name.size() <= {job.MAX_NAME_LENGTH}", "message": NAME_MESSAGE}
        ],
    }


def definition() -> Schema:
    columns = [
        {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
        {"name": "Nodes", "type": "integer", "jsonPath": ".spec.nodes"},
        {"name": "Step", "type": "integer", "jsonPath": ".status.progress.step"},
        {"name": "Restarts", "type": "integer", "jsonPath": ".status.restarts"},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        {"name": "Reason", "type": "string", "jsonPath": ".status.reason", "priority": 1},
        {"name": "Steps/s", "type": "number", "jsonPath": ".status.progress.stepsPerSecond", "priority": 1},
        {"name": "Protection", "type": "string", "jsonPath": ".status.protection", "priority": 1},
    ]
    scale = {"specReplicasPath": ".spec.nodes", "statusReplicasPath": ".status.nodes"}
    version = {
        "name": job.VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": columns,
        "subresources": {"status": {}, "scale": scale},
        "schema": {"openAPIV3Schema": resource_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the CRD would delete every job.
        "metadata": {"name": f"{job.PLURAL}.{job.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": job.GROUP,
            "scope": "Namespaced",
            "names": {"kind": job.KIND, "plural": job.PLURAL, "singular": job.KIND.lower()},
            "versions": [version],
        },
    }
