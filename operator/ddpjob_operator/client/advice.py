"""Suggests what a user can do about a job's `status.reason`. `ddpjob describe` and the web page show the advice."""

from ddpjob_operator.client.job import Job

_NO_OPERATOR = "No operator has seen this job yet. If that lasts, check that one runs and serves this namespace"
# For the reasons whose own message names no fix.
_ADVICE = {
    "Unschedulable": "No node has room for the pod. Ask for fewer GPUs or resources, or wait for a node",
    "ErrImagePull": "Check the image's name, and the pods' imagePullSecrets",
    "ImagePullBackOff": "Check the image's name, and the pods' imagePullSecrets",
    "CreateContainerConfigError": "Create what `env`, `checkpoint.secretName` or `podTemplate` refers to",
    "FailedMount": "Create what the volume refers to",
    "ClaimNotFound": "Create the claim, and the job starts by itself",
    "ConfigMapNotFound": "Create the ConfigMap, and the job starts by itself",
    "QuotaExceeded": "The job starts by itself once the namespace's quota has room",
    "Queued": "The job starts by itself once all its pods are admitted",
    "Suspended": "To carry on: ddpjob resume {name}",
    "CrashLoop": "Mend the error below. All output: ddpjob logs {name}",
    "RestartLimitExceeded": "To carry on from the last checkpoint: ddpjob retry {name}",
    "DeadlineExceeded": "To carry on from the last checkpoint: ddpjob retry {name}",
}


def message_of(job: Job) -> str:
    return job.status.message if job.status.observed_generation or job.namespace is None else _NO_OPERATOR


def advice_for(job: Job) -> str:
    """Empty where there is none. It is for jobs on a cluster."""
    return _ADVICE.get(job.status.reason, "").format(name=job.name) if job.namespace else ""
