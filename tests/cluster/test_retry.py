"""The way back from a failed job: the log of its lost pod, and a retry from an earlier step."""

import pytest

from support.cluster import ClusterJob, client, command, kubectl
from support.local import DDPJOB, TRAINEE, write_script
from support.trainee import assert_same_bits
from support.waiting import wait_for

GREETING = "print(f'hello from attempt {attempt}')\n"


@pytest.mark.soak
def test_a_failed_job_shows_its_lost_pods_log_and_is_retried_from_an_earlier_step(tmp_path, undisturbed):
    start = "run = ddpjob.init"
    script = write_script(tmp_path, TRAINEE.read_text().replace(start, GREETING + start))
    spec = {"checkpoint": {"everySteps": 4, "keep": 20}, "failurePolicy": {"fatalExitCodes": [7]}}
    arguments = ["--pace", "0.5", "--fault", "2,1,stepped,0,exit7"]
    old = ClusterJob(client().submit(script, arguments, code=tmp_path, workers_per_node=2, spec=spec).name)
    wait_for(lambda: len(old.steps()) > 5, old.describe)
    kubectl("delete", "pod", old.pod_names()[0], "--wait=false")
    old.ends("Failed")

    greetings = [line for line in command(DDPJOB, "logs", old.name).splitlines() if "hello" in line]
    assert [sorted(greetings[:2]), sorted(greetings[2:])] == [
        [f"[rank {rank}] hello from attempt {attempt}" for rank in (0, 1)] for attempt in (1, 2)
    ]
    assert command(DDPJOB, "logs", old.name, "--attempt", 2, "--rank", 1) == "[rank 1] hello from attempt 2\n"

    # It is suspended, so its pods come only after the old job and that job's code are gone.
    held = client().retry(old.name, spec={"suspend": True})
    client().delete(old.name)
    client().wait(held.name, "Suspended", timeout=60)
    command(DDPJOB, "retry", held.name, "--name", "again", "--from-step", 4, "--", "--pace", 0)
    client().delete(held.name)
    new = ClusterJob("again")
    assert new.ends("Succeeded")["attempts"][0]["firstStep"] == 4
    assert new.output == old.output and any(new.output.glob("checkpoints/set-aside-step-*"))
    assert_same_bits(new.weights(), undisturbed().weights())
