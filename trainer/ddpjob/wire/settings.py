"""The settings of a job that the training library needs. The agent passes them to workers as environment variables."""

import os
from dataclasses import dataclass, fields

from ddpjob.errors import Error

# In a job's output folder. It makes later attempts, and later jobs, start with the seed of the stored state.
SEED_FILE = "seed"


@dataclass(frozen=True)
class JobSettings:
    """Each field is the variable DDPJOB_<NAME>. The defaults hold under plain `python` and `torchrun`."""

    output_dir: str | None = None
    # Where the agent mirrors `output_dir` to.
    output_uri: str | None = None
    init_from: str | None = None
    attempt: int = 1
    gpus_per_node: int | None = None
    full_nodes: int | None = None
    min_nodes: int | None = None
    furthest_step: int = 0
    recent_faults: int = 0
    recent_seconds: int = 0
    checkpoint_every_seconds: int = 300
    checkpoint_every_steps: int = 0
    checkpoint_keep: int = 3
    # What the workers' random generators are seeded from. Only a worker that is to be observed gets it.
    seed: int | None = None
    # The step that the job goes back to once, and what tells this job from others in the same output folder.
    from_step: int | None = None
    job_id: str | None = None

    def as_environment(self) -> dict[str, str]:
        return {_variable(name): str(value) for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_environment(cls) -> "JobSettings":
        values: dict[str, str | int] = {}
        for field in fields(cls):
            text = os.environ.get(_variable(field.name))
            if not text:
                continue
            is_text = field.name in ("output_dir", "output_uri", "init_from", "job_id")
            if not is_text and not text.isdecimal():
                raise Error(f"{_variable(field.name)} is {text!r}. Set it to a whole number, or unset it.")
            values[field.name] = text if is_text else int(text)
        return cls(**values)  # type: ignore[arg-type]


def _variable(name: str) -> str:
    return f"DDPJOB_{name.upper()}"
