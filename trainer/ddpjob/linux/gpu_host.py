"""What `ddpjob doctor` reads about a GPU machine: its driver, its RDMA devices, and NCCL's own log."""

import re
import resource
from pathlib import Path

# By CUDA's major version.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_ENOUGH_LOCKED_BYTES = 2**30
_CAP_IPC_LOCK = 14


def why_driver_is_too_old(driver: str, cuda: str) -> str | None:
    oldest = _OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) >= oldest:
        return None
    return (
        f"NVIDIA {driver} is too old for CUDA {cuda}, which needs {oldest} or later. "
        "Upgrade the driver, or use an image whose torch is built for an older CUDA"
    )


def has_rdma_device() -> bool:
    return any(Path("/dev/infiniband").glob("uverbs*"))


def why_memlock_is_low() -> str | None:
    """RDMA registers its buffers as locked memory."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
    if limit == resource.RLIM_INFINITY or limit >= _ENOUGH_LOCKED_BYTES or capabilities >> _CAP_IPC_LOCK & 1:
        return None
    return (
        f"{limit // 1024} KiB may be locked, which is too little for RDMA. Set LimitMEMLOCK=infinity for the node's "
        "container runtime. The capability IPC_LOCK helps only a container that runs as root"
    )


def transports_in(nccl_log: str) -> list[str]:
    """Such as P2P, SHM, NET/IB and NET/Socket. With NCCL_DEBUG=INFO, NCCL logs one for each link that it opens."""
    return sorted(set(re.findall(r" via (NET/[^/\n]+|P2P|SHM)", nccl_log)))
