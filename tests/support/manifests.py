"""Specs that both the API server and `ddpjob run` must refuse, each with words that both must say."""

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
    "nothing kept": ({"script": "a.py", "checkpoint": {"keep": 0}}, ["spec.checkpoint.keep in body should be greater"]),
    "minNodes above nodes": (
        {"script": "a.py", "minNodes": 3, "nodes": 2},
        ["spec.minNodes: Invalid value", "must not be above nodes"],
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
    "an absolute initFrom": (
        {"script": "a.py", "checkpoint": {"initFrom": "/etc"}},
        ["spec.checkpoint.initFrom: Invalid value", "must stay on the volume"],
    ),
}


def manifest(spec, name="test"):
    return {"apiVersion": "ddpjob.dev/v1", "kind": "DDPJob", "metadata": {"name": name}, "spec": spec}
