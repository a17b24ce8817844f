"""The variables without which Ray must not be started."""

from pathlib import Path


def ray_variables(home: Path) -> dict[str, str]:
    """For a Ray instance that stays on loopback, with its files in `home`."""
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # as for the others: by default its workers yield to every other process
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's address, on Linux too
    }
