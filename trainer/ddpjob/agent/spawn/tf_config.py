"""Builds TF_CONFIG, the variable from which a TensorFlow worker learns the addresses of its peers.

TensorFlow has no central store as torch has. Each worker is a server, and must know all the others.
"""

import json

from ddpjob.wire.protocol import Assignment


def environment(assignment: Assignment) -> dict[str, str]:
    hosts = [f"[{address}]" if ":" in address else address for address in assignment.addresses]
    workers = [f"{host}:{port}" for host, port in zip(hosts, assignment.ports, strict=True)]
    # With no task of the type "chief", TensorFlow gives that part to worker 0.
    config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": assignment.node_rank}}
    return {"TF_CONFIG": json.dumps(config), "WORLD_SIZE": str(len(workers)), "RANK": str(assignment.node_rank)}
