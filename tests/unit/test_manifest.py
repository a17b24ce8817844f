import pytest
import yaml

from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec import crd
from ddpjob_operator.spec.manifest import read_manifest
from support.manifests import BAD_SPECS, CLEAN, HEAD, SAVED_AS, manifest


def problem(text):
    with pytest.raises(InvalidJob) as raised:
        read_manifest(text.encode() if isinstance(text, str) else text, "job.yaml")
    return str(raised.value)


@pytest.mark.parametrize(("spec", "words"), BAD_SPECS.values(), ids=BAD_SPECS)
def test_a_wrong_spec_is_refused_in_the_api_servers_words(spec, words):
    message = problem(yaml.safe_dump(manifest(spec)))
    assert all(each in message for each in words), message


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_job(data):
    read = read_manifest(data, "job.yaml")
    assert (read.name, read.spec.program, read.spec.nodes) == ("demo", ["train.py", "é 😀", "12:30"], 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "  gpusPerNod: 2\n", 'job.yaml:7: unknown field "spec.gpusPerNod": did you mean "gpusPerNode"?'),
        (HEAD + "  nodes: 1\n  nodes: 2\n", "job.yaml:8: the key 'nodes' is given twice"),
        (HEAD.replace("kind: ", "kind:\xa0"), "has a no-break space"),
        (f"```yaml\n{HEAD}```\n", "a Markdown fence is not part of a manifest"),
        (f"{HEAD}---\n{HEAD}", "holds 2 DDPJobs"),
        ("kind: PyTorchJob\n", "holds no DDPJob, only: PyTorchJob"),
        ("", "holds no DDPJob"),
        (CLEAN.replace(" 😀", "").encode("cp1252"), "job.yaml:7: this is not UTF-8 text"),
        (b"\x00\x01", "control characters"),
        ("a: &a [*a]\n", "64 levels"),
        ("[" * 2000, "64 levels"),
        ("#" * 2**22, "larger than 3 MiB"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_mistake_is_named_with_its_line(text, message):
    assert message in problem(text)


def test_every_field_of_the_crd_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undescribed(field, f"{path}.{name}")

    assert list(undescribed(crd.resource_schema(), "ddpjob")) == []
