"""Node checks in a real job: the matrix product on the device, and the all-reduce with NCCL or gloo."""

import os

import pytest

from support.local import ROOT, write_script


def faulty(fault, tmp_path):
    paths = [str(ROOT / "tests/support/faulty_node"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "TEST_NODE_FAULT": fault, "TEST_FAULTY_NODE": str(tmp_path / "bad")}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong", "is wrong"),
        pytest.param("slow", "times as long as on its peers", marks=pytest.mark.soak),
        pytest.param("crash", "ended with code 9", marks=pytest.mark.soak),
    ],
)
def test_a_faulty_node_is_replaced_before_the_first_attempt(tmp_path, start_two_nodes, device, fault, words):
    script = write_script(tmp_path, "pass")
    run = start_two_nodes(device, script=script, preflight=True, env=faulty(fault, tmp_path))
    status = run.succeeds()
    (failed,) = status["failedChecks"]
    assert words in failed["message"]
    assert f"CheckFailed: {failed['pod']} has failed its check" in run.printed
    assert (status["attempt"], status["podsNamed"]) == (1, 3)
    assert failed["pod"] not in [pod["name"] for pod in status["pods"]]
    assert [pod["check"]["state"] for pod in status["pods"]] == ["Passed"] * 2
    assert any(pod["check"].get("allReduceSeconds") for pod in status["pods"])
