"""The Python client, and on top of it the `ddpjob` command."""
