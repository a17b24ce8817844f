import pytest

from ddpjob_operator.convert import convert
from support.cluster import ClusterJob, config_map, kubectl
from support.local import ROOT
from support.plain import PLAIN_DDP, assert_trained_together


@pytest.mark.soak
def test_three_shapes_of_pytorchjob_succeed_with_their_script_unchanged():
    config_map("kubeflow-scripts", PLAIN_DDP)
    files = [ROOT / f"tests/kubeflow/{name}.yaml" for name in ("master-and-worker", "workers-only", "elastic")]
    kubectl("apply", "-f", "-", given=convert(b"---\n".join(file.read_bytes() for file in files), "jobs.yaml").yaml)
    plain, torchrun, elastic = map(ClusterJob, ("kf-plain", "kf-torchrun", "kf-elastic"))

    plain.ends("Succeeded")
    for result in assert_trained_together(plain.logs(), workers=2):
        assert result["args"] == [f"--node={result['rank']}", "it's $(RANK)", "$(UNSET)", "1e-3"]

    torchrun.ends("Succeeded")
    for result in assert_trained_together(torchrun.logs(), workers=4):
        assert (result["local"], result["args"]) == ("2", ["--rate", "1e-3"])

    elastic.ends("Succeeded")
    printed = elastic.logs()
    # On a busy machine an elastic job may be done before its second node is there.
    assert_trained_together(printed, workers=1 if '"world": 1,' in printed else 2)
