"""How the operator is set up. The chart writes this as JSON into DDPJOB_OPERATOR_SETTINGS."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

SETTINGS_VARIABLE = "DDPJOB_OPERATOR_SETTINGS"


class Settings(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)

    trainer_image: str
    # Holds the agent, for the init container of pods that run a user's image.
    operator_image: str
    image_pull_policy: str = "IfNotPresent"
    rendezvous_url: str
    rendezvous_port: int = 8080
    # Holds tls.crt, tls.key and ca.crt.
    tls_dir: str = "/tls"
    scrape_annotations: bool = True
    # The operator's own.
    namespace: str = "ddpjob-system"
    # Where it looks for jobs. None of them: everywhere.
    namespaces: tuple[str, ...] = ()
    requests_per_second: float = 50
    burst: int = 100
