"""The function of with_ddpjob.py through the Python client, as a user of Ray Train would start it."""

import json
import sys
from pathlib import Path

from with_ddpjob import train

from ddpjob_operator import LocalClient

config = json.loads(sys.argv[1])
LocalClient().fit(
    train, config=config, workers_per_node=2, gpus_per_node=0, output_path=config["folder"], code=Path(__file__).parent
)
