import json
import math
import subprocess
import sys

import pytest

from ddpjob.wire import protocol
from ddpjob.wire.protocol import AgentState, Assignment, Call, Directive, Failure, Progress

CALL = Call(
    "uid",
    3,
    AgentState(
        "10.0.0.1",
        1234,
        outcome="failed",
        failure=Failure("Hung", "x", "y", 1.5),
        progress=Progress(1, 0, 1, {"a": math.inf}),
    ),
    Directive("run", 1, Assignment(0, ("10.0.0.1",), 1234, 1, 1)),
)


def test_a_call_arrives_as_it_was_sent():
    assert protocol.decode(Call, protocol.encode(CALL)) == CALL


def test_fields_of_a_newer_peer_are_ignored_and_those_that_an_older_lacks_get_defaults():
    text = json.dumps({"job_uid": "uid", "sequence": 1, "state": {"address": "a", "port": 1, "newer": True}})
    assert protocol.decode(Call, text) == Call("uid", 1, AgentState("a", 1))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "{}",
        '{"job_uid": "uid", "sequence": "1", "state": {"address": "a", "port": 1}}',
        '{"job_uid": "uid", "sequence": 1, "state": null}',
        "[" * 10**5,
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_call_is_refused(text):
    with pytest.raises(protocol.MalformedMessage):
        protocol.decode(Call, text)


@pytest.mark.parametrize("module", ["ddpjob", "ddpjob.agent.main", "ddpjob_operator.client.command.run_locally"])
def test_torch_is_not_imported_by(module):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; sys.exit('torch' in sys.modules)"], check=True)
