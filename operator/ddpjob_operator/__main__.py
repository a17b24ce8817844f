"""`python -m ddpjob_operator` is the `ddpjob` command."""

from ddpjob_operator.client.command import main

main(prog_name="ddpjob")
