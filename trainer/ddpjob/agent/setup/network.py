"""Finds the network interface that has a pod's address.

Left alone, NCCL takes an InfiniBand interface or else the first that it finds, and gloo goes by the host's name. With a
second network or `hostNetwork`, other pods may not be able to reach either.
"""

import contextlib
import fcntl
import ipaddress
import socket
from pathlib import Path

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def interface_with(address: str) -> str | None:
    wanted = ipaddress.ip_address(address).packed
    with contextlib.suppress(OSError):
        if len(wanted) > 4:
            rows = (line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines())
            return next((row[-1] for row in rows if row[0] == wanted.hex()), None)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):  # it has no address
                    if fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))[20:24] == wanted:
                        return name
    return None


def interface_variables(address: str, environment: dict[str, str]) -> dict[str, str]:
    """Only those that the user has not set, here or in a file of NCCL's."""
    if (name := interface_with(address)) is None:
        return {}
    files = [Path("/etc/nccl.conf"), Path(environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME')}/.nccl.conf")]
    variables = {"NCCL_SOCKET_IFNAME": f"={name}"}  # without the =, eth1 would match eth10 too
    for file in files:
        with contextlib.suppress(OSError):
            if b"NCCL_SOCKET_IFNAME" in file.read_bytes():
                variables = {}
    if ":" not in address:  # gloo takes an interface's first address, which may be of the other family
        variables["GLOO_SOCKET_IFNAME"] = name
    return {variable: value for variable, value in variables.items() if variable not in environment}
