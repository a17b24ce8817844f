"""A few conventions of Kubernetes: the API's paths, and the `$(NAME)` references in a container's fields.

They are here so that code can use them without the Kubernetes client, which is slow to import.
"""

import re
from typing import Any

from ddpjob_operator.spec import job

Object = dict[str, Any]

# In a container's command, arguments and variables: `$$`, or `$(NAME)`.
REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def unexpanded(text: str) -> str:
    """What the kubelet turns into `text`."""
    return text.replace("$", "$$")


def jobs_path(namespace: str | None = None) -> str:
    return f"/apis/{job.API_VERSION}{f'/namespaces/{namespace}' if namespace else ''}/{job.PLURAL}"


def core_path(plural: str, namespace: str | None = None) -> str:
    return f"/api/v1{f'/namespaces/{namespace}' if namespace else ''}/{plural}"
