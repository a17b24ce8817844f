"""Good and bad manifests, on which the API server and ddpjob must agree."""

import json

import yaml

# Each with words that both must say.
BAD_SPECS = {
    "no entry point": ({}, ["spec: Invalid value", "set exactly one of script, module and command"]),
    "two entry points": ({"script": "a.py", "module": "a"}, ["set exactly one of script, module and command"]),
    "no nodes": (
        {"script": "a.py", "nodes": 0},
        ["spec.nodes: Invalid value: 0: spec.nodes in body should be greater than or equal to 1"],
    ),
    "too many nodes": ({"script": "a.py", "nodes": 5000}, ["spec.nodes in body should be less than or equal to 1024"]),
    "negative GPUs": (
        {"script": "a.py", "gpusPerNode": -1},
        ["spec.gpusPerNode: Invalid value: -1: spec.gpusPerNode in body should be greater than or equal to 0"],
    ),
    "negative restarts": (
        {"script": "a.py", "failurePolicy": {"maxRestarts": -2}},
        ["spec.failurePolicy.maxRestarts in body should be greater than or equal to 0"],
    ),
    "too many restarts in a window": (
        {"script": "a.py", "failurePolicy": {"maxRestarts": 101, "restartWindowSeconds": 60}},
        ["Invalid value", "100 at most"],
    ),
    "nothing kept": ({"script": "a.py", "checkpoint": {"keep": 0}}, ["spec.checkpoint.keep in body should be greater"]),
    "minNodes above nodes": (
        {"script": "a.py", "minNodes": 3, "nodes": 2},
        ["spec.minNodes: Invalid value", "must not be above nodes"],
    ),
    "node checks for a command": (
        {"command": ["true"], "preflight": True},
        ["spec.preflight: Invalid value", "needs a PyTorch script or module"],
    ),
    "a Volcano queue without Volcano": (
        {"script": "a.py", "scheduling": {"volcanoQueue": "night"}},
        ["spec.scheduling.volcanoQueue: Invalid value", "set scheduling.gang to volcano"],
    ),
    "an elastic job in a queue": (
        {"script": "a.py", "nodes": 2, "minNodes": 1, "scheduling": {"queue": "team"}},
        ["spec.scheduling.queue: Invalid value", "cannot go with minNodes below nodes"],
    ),
    "an unknown gang": (
        {"script": "a.py", "scheduling": {"gang": "x"}},
        ['spec.scheduling.gang: Unsupported value: "x"'],
    ),
    "an unknown framework": ({"script": "a.py", "framework": "jax"}, ['spec.framework: Unsupported value: "jax"']),
    "two TensorFlow workers on a node": (
        {"script": "a.py", "framework": "tensorflow", "workersPerNode": 2},
        ["spec.workersPerNode: Invalid value", "must be 1 with framework tensorflow"],
    ),
    "an empty command": ({"command": []}, ["spec.command in body should have at least 1 items"]),
    "an empty script": ({"script": ""}, ["spec.script in body should be at least 1 chars long"]),
    "a number as an argument": ({"script": "a.py", "args": [0.001]}, ["spec.args[0] in body must be of type string"]),
    "a count in quotes": ({"script": "a.py", "nodes": "2"}, ["spec.nodes in body must be of type integer"]),
    "too many arguments": (
        {"script": "a.py", "args": ["a"] * 257},
        ["spec.args: Too many: 257: must have at most 256"],
    ),
    "a misspelt field": ({"script": "a.py", "node": 2}, ['unknown field "spec.node"']),
    "a variable without a name": ({"script": "a.py", "env": [{"value": "1"}]}, ["spec.env[0].name: Required value"]),
    "a path above the volume": (
        {"script": "a.py", "checkpoint": {"path": "a/../../b"}},
        ["spec.checkpoint.path: Invalid value", "must stay on the volume"],
    ),
    "a URI that climbs": (
        {"script": "a.py", "checkpoint": {"uri": "s3://bucket/a/../b"}},
        ["spec.checkpoint.uri: Invalid value", "must be s3://bucket/folder"],
    ),
    "a URI and a claim": (
        {"script": "a.py", "checkpoint": {"uri": "s3://bucket/a", "claimName": "c"}},
        ["spec.checkpoint.uri: Invalid value", "cannot go with checkpoint.claimName"],
    ),
    "an absolute initFrom": (
        {"script": "a.py", "checkpoint": {"initFrom": "/etc"}},
        ["spec.checkpoint.initFrom: Invalid value", "must stay on the volume"],
    ),
}


def manifest(spec, name="test"):
    return {"apiVersion": "ddpjob.dev/v1", "kind": "DDPJob", "metadata": {"name": name}, "spec": spec}


HEAD = "apiVersion: ddpjob.dev/v1\nkind: DDPJob\nmetadata:\n  name: demo\nspec:\n  script: train.py\n"
CLEAN = HEAD + '  args: ["é 😀", "12:30"]\n  nodes: 2\n'
_AS_OBJECT = yaml.safe_load(CLEAN)
_CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"
_FROM_THE_SERVER = '  uid: 0c5e\n  generation: 2\n  resourceVersion: "7"\n  creationTimestamp: "2026-01-01T00:00:00Z"\n'

# CLEAN, as people save and type it.
SAVED_AS = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "json": json.dumps(_AS_OBJECT).encode(),
    "json with tabs": json.dumps(_AS_OBJECT, indent="\t").encode(),
    "among other kinds": f"{_CONFIG_MAP}---\n{CLEAN}---\n".encode(),
    "in a list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [_AS_OBJECT]}).encode(),
    "from kubectl get": f"{CLEAN}status:\n  phase: Running\n".replace("spec:", f"{_FROM_THE_SERVER}spec:").encode(),
    "empty fields": f"{CLEAN}  env:\n  checkpoint: ~\n".encode(),
    "unquoted": (HEAD + "  args: [é 😀, 12:30]\n  nodes: 2.0\n").encode(),
    "merged": (HEAD + '  <<: {nodes: 2}\n  args: ["é 😀", !!str 12:30]\n').encode(),
    "anchors": (HEAD + '  args: ["é 😀", "12:30"]\n  nodes: &all 2\n  minNodes: *all\n').encode(),
}


def _with_metadata(line):
    return HEAD.replace("spec:", f"  {line}\nspec:")


_TEXTS = {
    "two jobs": (f"{HEAD}---\n{HEAD.replace('demo', 'other')}", None),
    "a generated name": (HEAD.replace("name: demo", f"generateName: {'a' * 70}-"), None),
    "labels": (_with_metadata('labels: {a.com/b: "1", c: ""}'), None),
    "an octal number": (HEAD + "  nodes: 010\n", None),
    "yes for true": (HEAD + "  suspend: yes\n", None),
    "a date as an argument": (HEAD + "  args: [2026-01-01]\n", None),
    "a bad second job": (
        f"{HEAD}---\n{HEAD.replace('script', 'scrpt')}",
        ':13: unknown field "spec.scrpt": did you mean',
    ),
    "a misspelt section": (HEAD.replace("spec:", "spce:"), ':5: unknown field "spce": did you mean "spec"?'),
    "misspelt metadata": (_with_metadata("lables: {}"), ':5: unknown field "metadata.lables": did you mean "labels"?'),
    "a number as a label": (_with_metadata("labels: {run: 7}"), ":5: metadata.labels.run: Invalid value: 7: must be"),
    "a space in a label": (_with_metadata("labels: {run: a b}"), ':5: metadata.labels.run: Invalid value: "a b"'),
    "a bad annotation": (_with_metadata("annotations: {a b: c}"), ':5: metadata.annotations: Invalid value: "a b"'),
    "a bad namespace": (_with_metadata("namespace: My_Team"), ":5: metadata.namespace: Invalid value"),
    "a bad name": (HEAD.replace("demo", "My_Job"), ":4: metadata.name"),
    "a long name": (HEAD.replace("demo", "a" * 64), "63 characters at most"),
    "no name": (HEAD.replace("name: demo", "labels: {}"), "metadata.name"),
    "no spec": (HEAD.partition("spec:")[0], "spec: Required value"),
    "another version": (HEAD.replace("/v1", "/v2"), ":1: apiVersion must be ddpjob.dev/v1"),
    "a tab": (HEAD + "\tnodes: 2\n", ":7: a tab cannot indent YAML"),
    "a key twice": (
        json.dumps(_AS_OBJECT).replace('"nodes"', '"nodes": 1,\n"nodes"'),
        ":2: the key 'nodes' is given twice",
    ),
    "an exponent": (HEAD + "  args: [--lr, 1e-3]\n", ":7: spec.args[1]: Invalid value: 0.001"),
    "y as an argument": (HEAD + "  args: [--shuffle, y]\n", "must be of type string: put it in quotes"),
    "an empty argument": (HEAD + "  args: [a, ~]\n", "spec.args[1]"),
    "a number as a value": (
        HEAD + "  env: [{name: A, value: 1}]\n",
        "spec.env[0].value in body must be of type string",
    ),
    "half a node": (HEAD + "  nodes: 1.5\n", "spec.nodes in body must be of type integer"),
    "a field outside spec": (HEAD + "nodes: 2\n", ':7: unknown field "nodes": does it belong under spec?'),
    "a bomb": ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100000 values"),
}
# Each file's bytes, and what `validate` says of a bad one.
FILES = {
    **{name: (data, None) for name, data in SAVED_AS.items()},
    **{name: (text.encode(), message) for name, (text, message) in _TEXTS.items()},
    **{name: (json.dumps(manifest(spec)).encode(), words[-1]) for name, (spec, words) in BAD_SPECS.items()},
}
