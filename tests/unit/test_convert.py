import copy
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpjob_operator.convert import convert
from ddpjob_operator.convert.fields import leaves
from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec.documents import read_documents
from ddpjob_operator.spec.dump import dump_yaml
from ddpjob_operator.spec.manifest import read_manifest

FIXTURES = Path(__file__).parents[1] / "kubeflow"
NO_CLAIM = "the DDPJob has no checkpoint.claimName"
TORCHRUN = ["torchrun", "train.py"]
GPUS = {"limits": {"nvidia.com/gpu": 4}}


def objects_of(text):
    return [document.content for document in read_documents(text.encode(), "out.yaml")]


def role(replicas=2, policy=None, pod=None, **container):
    container = {"name": "pytorch", "image": "model:1", "command": ["python", "train.py"], **container}
    template = {"spec": {"containers": [container], **(pod or {})}}
    return {"replicas": replicas, "restartPolicy": policy, "template": template}


def pytorchjob(worker=None, master=None, labels=None, **spec):
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": "demo", "labels": labels},
        "spec": {"pytorchReplicaSpecs": {"Master": master, "Worker": worker or role()}, **spec},
    }


def trainjob(trainer=None, **spec):
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {"name": "demo"},
        "spec": {
            "runtimeRef": {"name": "team-torch"},
            "trainer": {"image": "model:1", "command": TORCHRUN, **(trainer or {})},
            **spec,
        },
    }


def runtime(**spec):
    found = objects_of((FIXTURES / "trainjob.yaml").read_text())[1]
    return found | {"spec": found["spec"] | spec}


def converted(*objects, entrypoint=None):
    """The DDPJob's spec, and the notes but the one that every job gets."""
    result = convert(dump_yaml(objects).encode(), "job.yaml", entrypoint)
    notes = [note for note in result.notes if NO_CLAIM not in note]
    return read_manifest(result.yaml.encode(), "out.yaml").raw_spec, "\n".join(notes)


def fixture(name):
    return convert((FIXTURES / name).read_bytes(), name)


def test_a_master_and_its_workers_become_nodes():
    spec, notes = converted(pytorchjob(role(3, args=["--rate", "1e-3"]), role(None, args=["--rate", "1e-3"])))
    assert (spec, notes) == ({"image": "model:1", "command": ["python", "train.py", "--rate", "1e-3"], "nodes": 4}, "")


def test_what_the_server_and_kubeflow_filled_in_goes_without_a_note():
    result = fixture("from-the-server.yaml")
    settings, job = objects_of(result.yaml)
    assert settings["metadata"] == {"name": "settings", "namespace": "vision"}
    assert settings["data"] == {"augment": "y", "mode": "0o7"}
    assert job == {
        "apiVersion": "ddpjob.dev/v1",
        "kind": "DDPJob",
        "metadata": {"name": "resnet", "namespace": "vision", "labels": {"team": "vision"}},
        "spec": {
            "image": "resnet:3",
            "script": "train.py",
            "nodes": 4,
            "gpusPerNode": 8,
            "resources": {"limits": {"memory": "64Gi"}},
            "scheduling": {"queue": "research"},
            "ttlSecondsAfterFinished": 0,
            "activeDeadlineSeconds": 7200,
            "podTemplate": {
                "spec": {"containers": [{"name": "shipper", "image": "shipper:2"}], "nodeSelector": {"pool": "a100"}}
            },
        },
    }
    (note,) = result.notes
    assert note.startswith(f"from-the-server.yaml:10: {NO_CLAIM}")


def test_a_trainjob_is_laid_over_its_runtime():
    result = fixture("trainjob.yaml")
    (job,) = objects_of(result.yaml)
    assert job["spec"] == {
        "image": "team-torch:7",
        "script": "tune.py",
        "env": [{"name": "LEVEL", "value": "debug"}, {"name": "CACHE", "value": "/data"}],
        "nodes": 4,
        "gpusPerNode": 2,
        "gpuResourceName": "amd.com/gpu",
        "failurePolicy": {"maxRestarts": 3},
        "scheduling": {"gang": "coscheduling"},
        "podTemplate": {
            "spec": {
                "containers": [{"name": "trainer", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "corpus"}}],
                "nodeSelector": {"pool": "mi300"},
            }
        },
    }
    assert [note.split(": ")[:2] for note in result.notes if NO_CLAIM not in note] == [
        ["trainjob.yaml:36", "spec.template.spec.replicatedJobs[0]"],
        ["trainjob.yaml:8", "spec.initializer.dataset"],
        ["trainjob.yaml:34", "spec.template.spec.network.subdomain"],
    ]


POOL = {"nodeSelector": {"pool": "big"}}
JOB_PATCH = {"name": "node", "template": {"spec": {"template": {"spec": POOL}}}}
RUNTIME_PATCH = {"manager": "me", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [JOB_PATCH]}}}}
QUEUED = {"kueue.x-k8s.io/queue-name": "research"}
VOLCANO = {"minAvailable": 2, "queue": "night", "priorityClass": "high"}


def running(*command, **container):
    return pytorchjob(role(command=list(command), **container))


@pytest.mark.parametrize(("job", "fields", "note"), [
    # The program
    (running("torchrun", "--nproc_per_node", "3", "train.py", "--nnodes", "9"),
     {"script": "train.py", "args": ["--nnodes", "9"], "workersPerNode": 3, "nodes": 2}, None),
    (running("python3", "-u", "-m", "torch.distributed.run", "--nproc=2", "-m", "pkg.train"),
     {"module": "pkg.train", "workersPerNode": 2}, None),
    (running("torchrun", "--nproc-per-node=$(N)", "train.py", env=[{"name": "N", "value": "2"}]),
     {"script": "train.py", "workersPerNode": 2}, None),
    (running("torchrun", "--nnodes=$(WORLD_SIZE)", "--node_rank=$(RANK)", "train.py", resources=GPUS),
     {"script": "train.py"}, "--nnodes, --node-rank left out"),
    (running("torchrun", "--standalone", "--tee", "3", "train.py", resources=GPUS),
     {"command": ["torchrun", "--tee", "3", "train.py"]}, "stays a command, without warm restarts, because of --tee"),
    (running("python", "-m", "torch.distributed.launch", "train.py", resources=GPUS),
     {"command": ["python", "-m", "torch.distributed.launch", "train.py"]}, "the local rank as an argument"),
    (running("torchrun", "train.py", "$(RANK)", resources=GPUS),
     {"command": ["sh", "-c", 'exec torchrun train.py "${RANK}"']}, "because of $(RANK)"),
    (running("torchrun", "--novel", "x", "train.py", resources=GPUS),
     {"command": ["torchrun", "--novel", "x", "train.py"]}, None),
    (running("bash", "-c", "torchrun --rdzv_id=1 train.py", resources=GPUS),
     {"command": ["bash", "-c", "torchrun --rdzv_id=1 train.py"]}, "remove --rdzv_id"),
    (running(args=["python3", "train.py"]), {"command": ["python3", "train.py"]}, "taken as the whole command"),
    # Sizes
    (running(*TORCHRUN, resources=GPUS), {"gpusPerNode": 4, "workersPerNode": None, "resources": None}, None),
    (running(*TORCHRUN, resources={"requests": {"cpu": "2500m"}}), {"workersPerNode": 3}, "a worker for each CPU"),
    (running(*TORCHRUN, env=[{"name": "PET_NPROC_PER_NODE", "value": "2"}]), {"workersPerNode": 2, "env": None}, None),
    (pytorchjob(role(command=TORCHRUN, resources=GPUS), nprocPerNode="1"), {"workersPerNode": 1}, None),
    (pytorchjob(nprocPerNode=2), {"workersPerNode": 2}, "WORLD_SIZE counts nodes"),
    (pytorchjob(role(resources={"limits": {"nvidia.com/gpu": 0}})), {"gpusPerNode": None, "resources": None}, None),
    (pytorchjob(role(resources={"limits": {"habana.ai/gaudi": 1}})), {"gpusPerNode": None}, "If it is a GPU"),
    (pytorchjob(role(0), role(1)), {"nodes": 1}, None),
    (pytorchjob(role(4), elasticPolicy={"minReplicas": 2, "maxReplicas": 4}), {"nodes": 4, "minNodes": 2}, None),
    (pytorchjob(role(4), elasticPolicy={"maxReplicas": 3}), {"nodes": 3, "minNodes": None}, "has 3 and not 4"),
    (running("torchrun", "--nnodes=1:4", "train.py", resources=GPUS), {"nodes": 2, "minNodes": 1}, "kubectl scale"),
    # Restarts and time limits
    (pytorchjob(runPolicy={"backoffLimit": 0}), {"failurePolicy": {"maxRestarts": 0}}, None),
    (pytorchjob(backoffLimit=7, ttlSecondsAfterFinished=60),
     {"failurePolicy": {"maxRestarts": 7}, "ttlSecondsAfterFinished": 60}, None),
    (pytorchjob(role(policy="Never"), backoffLimit=7), {"failurePolicy": {"maxRestarts": 0}}, "spec.backoffLimit"),
    (pytorchjob(role(policy="Never"), elasticPolicy={"maxRestarts": 9}), {"failurePolicy": {"maxRestarts": 9}}, None),
    (pytorchjob(backoffLimit=2, elasticPolicy={"maxRestarts": 9}), {"failurePolicy": {"maxRestarts": 9}}, "become one"),
    (pytorchjob(role(policy="ExitCode")), {"failurePolicy": {"fatalExitCodes": list(range(1, 128))}}, None),
    (pytorchjob(role(policy="Always")), {"failurePolicy": None}, "taken as OnFailure"),
    (pytorchjob(runPolicy={"suspend": True, "cleanPodPolicy": "All"}), {"suspend": True}, "cleanPodPolicy: left out"),
    # Queues and gangs
    (pytorchjob(labels=QUEUED, runPolicy={"suspend": True}),
     {"scheduling": {"queue": "research"}, "suspend": None}, "would never resume"),
    (pytorchjob(labels=QUEUED, elasticPolicy={"minReplicas": 1, "maxReplicas": 2}), {"minNodes": None}, "not elastic"),
    (pytorchjob(role(pod={"schedulerName": "volcano"})),
     {"scheduling": {"gang": "volcano"}, "podTemplate": None}, None),
    (pytorchjob(runPolicy={"schedulingPolicy": VOLCANO}),
     {"scheduling": {"gang": "volcano", "volcanoQueue": "night"},
      "podTemplate": {"spec": {"priorityClassName": "high"}}}, None),
    (pytorchjob(schedulingPolicy={"minAvailable": 2}), {"scheduling": None}, "names no gang scheduler"),
    # What would not work as it did
    (pytorchjob(role(image="model:2", env=[{"name": "A"}]), role(1, env=[{"name": "B"}, {"name": "A"}])),
     {"image": "model:1"}, "differs in spec.containers.pytorch.image, spec.containers.pytorch.env.B"),
    (running("python", "train.py", "tcp://demo-master-0:23456"), {}, "command[2]: mentions demo-master-0"),
    (running("sh", "-c", "echo $PET_RDZV_ENDPOINT"), {}, "mentions PET_RDZV_ENDPOINT"),
    (pytorchjob(role(env=[{"name": "MASTER_ADDR", "value": "demo-worker-0"}])), {"env": None}, "MASTER_ADDR left out"),
    (pytorchjob(role(pod={"serviceAccountName": "reader"})), {}, "automountServiceAccountToken"),
    (pytorchjob(role() | {"replica": 4}), {"nodes": 2}, 'Did you mean "replicas"?'),
    (pytorchjob(novel={"items": [{"deep": False}]}), {}, "spec.novel.items[0].deep: left out"),
    # TrainJobs without their runtime
    (trainjob({"numNodes": 3, "resourcesPerNode": {"limits": {"cpu": 2}}}, suspend=True, activeDeadlineSeconds=9),
     {"nodes": 3, "workersPerNode": 2, "suspend": True, "activeDeadlineSeconds": 9}, "team-torch is not in this file"),
    (trainjob(podSpecOverrides=[{"targetJobs": [{"name": "node"}], **POOL}]), {"podTemplate": {"spec": POOL}}, ""),
    (trainjob(runtimePatches=[RUNTIME_PATCH]), {"podTemplate": {"spec": POOL}}, ""),
    (trainjob(podSpecOverrides=[{"targetJobs": [{"name": "fetch"}], **POOL}]),
     {"podTemplate": None}, "podSpecOverrides[0].nodeSelector.pool: left out"),
])  # fmt: skip
def test_each_field_is_mapped_or_named(job, fields, note):
    spec, notes = converted(job)
    assert {key: spec.get(key) for key in fields} == fields
    assert notes == "" if note is None else note in notes


def test_the_entry_point_goes_before_the_arguments():
    job = running(args=["--price", "$$5"], resources=GPUS)
    spec, _ = converted(job, entrypoint=["torchrun", "train.py", "$$"])
    assert (spec["script"], spec["args"]) == ("train.py", ["$$", "--price", "$5"])


def test_arguments_reach_the_program_as_kubernetes_would_have_expanded_them():
    expanded = {
        "$(RANK)x $(RANK)": "1x 1",
        "$$(RANK) $$$(RANK) $$ $ $(": "$(RANK) $1 $ $ $(",
        "$(SECRET)": "a  'b' * $HOME",
        "$(FIXED)": "$(LATER)/$",
        "$(DERIVED)": "from the pod",
        "$(FROM_MAP) $(hostname)": "mapped $(hostname)",
        "'\"; `id` $HOME *\n": "'\"; `id` $HOME *\n",
        "": "",
    }
    env = [
        {"name": "SECRET", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
        {"name": "FIXED", "value": "$$(LATER)/$$"},
        {"name": "DERIVED", "value": "$(SECRET)!"},
    ]
    job = running("printf", r"%s\0", args=list(expanded), env=env, envFrom=[{"configMapRef": {"name": "map"}}])
    in_pod = {"RANK": "1", "SECRET": expanded["$(SECRET)"], "DERIVED": "from the pod", "FROM_MAP": "mapped"}
    shell, *arguments = converted(job)[0]["command"]
    printed = subprocess.check_output([shutil.which(shell), *arguments], env=in_pod, text=True)
    assert printed.split("\0")[:-1] == list(expanded.values())


def test_a_master_and_workers_that_differ_only_in_how_they_meet_run_one_program():
    master, worker = (["torchrun", f"--node_rank={rank}", "--nproc_per_node=2", "train.py"] for rank in (0, "$(RANK)"))
    assert converted(pytorchjob(role(command=worker), role(1, command=master)))[0]["script"] == "train.py"


def test_a_host_name_in_a_script_is_found_too():
    scripts = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"run.sh": "ping demo-worker-1\nping other-worker-1"}}
    assert converted(scripts, pytorchjob())[1] == (
        "job.yaml:4: data.run.sh: mentions demo-worker-1: "
        "a DDPJob's pods have no such host name. Use MASTER_ADDR, or DDPJOB_NODE_IPS"
    )


def test_jobs_that_share_a_runtime_do_not_share_their_changes():
    jobs = [trainjob({"env": [{"name": "LEVEL", "value": "debug"}]}), trainjob(), runtime()]
    first, second = objects_of(convert(json.dumps({"kind": "List", "items": jobs}).encode(), "job.json").yaml)
    assert [job["spec"]["env"][0]["value"] for job in (first, second)] == ["debug", "info"]


@pytest.mark.parametrize(("objects", "problem"), [
    ([running(args=["--epochs", "3"])], 'job.yaml:15: .*has no command.*--entrypoint "python train.py"'),
    ([pytorchjob(role(args=["--worker"]), role(1))], "Worker.*runs another program"),
    ([running("python", "train.py", 3)], r"job.yaml:20: .*command\[2\]: must be text, not 3: put it in quotes"),
    ([running("sh", "-c", "x" * 5000)], r"job.yaml:15: as a DDPJob, spec.command\[2\]: Too long.*ConfigMap"),
    ([pytorchjob(role("2"))], "replicas: must be a whole number.*remove the quotes"),
    ([pytorchjob(role(0))], "has no replicas"),
    ([pytorchjob(master=role(2))], "Master.replicas: is 2"),
    ([pytorchjob(nprocPerNode="gpu")], "but no GPU"),
    ([pytorchjob(nprocPerNode="many")], "give auto, cpu, gpu or a number"),
    ([pytorchjob(role(resources=GPUS | {"requests": {"nvidia.com/gpu": 2}}))], "one whole number of one kind of GPU"),
    ([pytorchjob(elasticPolicy={"minReplicas": 3, "maxReplicas": 2})], "3 to 2 nodes"),
    ([pytorchjob() | {"metadata": {"name": "Demo"}}], "^job.yaml:4: metadata.name: Invalid value"),
    ([pytorchjob() | {"apiVersion": "batch/v1"}], "must be kubeflow.org/v1"),
    ([trainjob(), runtime(mlPolicy={"mpi": {}})], "mlPolicy.mpi: .*use a torch runtime"),
    ([pytorchjob(role(0)), pytorchjob(nprocPerNode="gpu")], "has no replicas.*\n.*but no GPU"),
    ([{"kind": "TFJob"}], "holds no PyTorchJob or TrainJob, only: TFJob"),
    ([pytorchjob(), ["stray"]], "not a Kubernetes object"),
    ([{"kind": "List", "items": [pytorchjob(), "stray"]}], r"items\[1\]: must be a mapping"),
])  # fmt: skip
def test_what_cannot_be_converted_is_refused_with_its_place_and_a_fix(objects, problem):
    with pytest.raises(InvalidJob, match=problem):
        converted(*objects)


@pytest.mark.parametrize("text", ["1e-3", "y", "N", "on", "0o7", "08", "1_0", "~", "", "12:30", "a\n b\n", "\x85"])
def test_text_is_written_so_that_kubectl_reads_text(text):
    assert objects_of(dump_yaml([{text: [text]}])) == [{text: [text]}]


SAMPLES = [objects_of(file.read_text()) for file in sorted(FIXTURES.iterdir())]
ODD_VALUES = [None, True, -1, 0, 2**40, 0.5, "", "x\ny", "$(", "-m", "²", [], [None], [[]], [{}], {}, {"name": {}}]


@settings(max_examples=100)
@given(st.data())
def test_a_mangled_file_is_converted_or_refused_and_nothing_else(data):
    objects = copy.deepcopy(data.draw(st.sampled_from(SAMPLES)))
    for _ in range(data.draw(st.integers(1, 2))):
        paths = dict.fromkeys(path[:length] for path, _ in leaves(objects) for length in range(1, len(path) + 1))
        *above, last = data.draw(st.sampled_from(list(paths)))
        holder = objects
        for key in above:
            holder = holder[key]
        holder[last] = copy.deepcopy(data.draw(st.sampled_from(ODD_VALUES)))
    try:
        result = convert(json.dumps({"kind": "List", "items": objects}).encode(), "job.json")
    except InvalidJob as problem:
        lines = str(problem).split("\n")
    else:
        lines = result.notes
        read_manifest(result.yaml.encode(), "out.yaml")
    assert all(line.startswith("job.json") and "\n" not in line for line in lines)
