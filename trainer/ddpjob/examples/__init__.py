"""Runnable scripts. Each reads from top to bottom: `ddpjob run -m ddpjob.examples.NAME`."""
