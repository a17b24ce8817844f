"""Scripts that were written for torchrun, with `ddpjob.protect` and without."""

import re

import pytest

from support.cluster import CLAIM, ClusterJob, command, config_map, kubectl, metrics_of, paused
from support.protected import HARNESS, PROTECTED, results_in, under_torchrun
from support.trainee import SCRIPTS, assert_same_bits
from support.waiting import wait_for


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_a_protected_script_ends_in_the_same_bits_after_losing_pod_0_and_a_node(tmp_path, torch_image):
    script, epochs = PROTECTED / "epochs.py", "40"
    job = ClusterJob.apply(
        "protected",
        image=torch_image,
        code=config_map("protected", HARNESS, script),
        script=HARNESS.name,
        args=["--pace", "0.2", script.name, "--batch-norm"],
        # One thread, as in the reference: batch norm sums in another order with two.
        env=[{"name": "EPOCHS", "value": epochs}, {"name": "OMP_NUM_THREADS", "value": "1"}],
        nodes=2,
        checkpoint=CLAIM,
    )
    job.trains()
    kubectl("delete", "pod", job.pod_names()[0], "--wait=false")
    job.trains(after_attempt=1)
    assert (job.status["lastFailure"]["reason"], job.repeated_steps()) == ("PodLost", 0)
    with paused(job.pods()[0]["spec"]["nodeName"]):
        job.trains(after_attempt=2)
    assert job.status["lastFailure"]["reason"] == "NodeLost"
    job.hurry()
    status = job.ends("Succeeded")
    assert (status["attempt"], status["restarts"], status["protection"]) == (3, 0, "Exact")
    assert_same_bits(results_in(job.output), under_torchrun(tmp_path, script, "--batch-norm", EPOCHS=epochs))


@pytest.mark.soak
def test_an_untouched_script_shows_its_step_its_pace_and_its_stall(torch_image):
    script = SCRIPTS / "untouched.py"
    job = ClusterJob.apply(
        "untouched",
        image=torch_image,
        code=config_map("untouched", script),
        script=script.name,
        nodes=2,
        checkpoint=CLAIM,
        failurePolicy={"hangTimeoutSeconds": 3},
    )
    job.wait(lambda status: status.get("progress", {}).get("stepsPerSecond"))
    step, pace = re.search(
        r"Running +2 +(\d+) .* ([\d.]+) +Watched", kubectl("get", "ddpjob", job.name, "-o", "wide")
    ).groups()
    assert 0 < float(pace) <= 20
    scraped = metrics_of(job.pods()[0])
    assert float(re.search(r"^ddpjob_step\{.* (.+)", scraped, re.MULTILINE)[1]) >= int(step) > 0
    assert "ddpjob_step_duration_seconds{" in scraped

    command("docker", "exec", "ddpjob-control-plane", "touch", f"/ddpjob-volume/{job.output.name}/stall")
    kubectl("wait", "--for=condition=Stalled", f"ddpjob/{job.name}", "--timeout=60s")
    wait_for(lambda: "Stalled" in job.event_reasons(), "the event", interval=0.3)
    assert "read_from_a_dead_disk" in (job.output / "stacks/attempt-1/rank-1.txt").read_text()
    assert job.status["attempt"] == 1
    job.hurry()
    job.patch(failurePolicy={"restartOnStall": True})
    status = job.ends("Succeeded")
    assert (status["restarts"], status["lastFailure"]["reason"], status["lastFailure"]["rank"]) == (1, "Hung", 1)
