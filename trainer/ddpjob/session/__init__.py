"""The core that all front ends share: it decides when to save, finds the state to resume from, and talks to the agent.

Start with `session.py`. The modules here use these terms:

The agent is the ddpjob process that runs a node's workers, and outlives them. A snapshot is a copy of the run's state
in a slot, which is shared memory that the agent holds. To commit a snapshot is to write it to storage, where it becomes
a checkpoint. A safe point is a moment between two steps at which the state may be saved.

Most state is replicated: equal on all ranks, and stored once. A rank's part is the rest, such as its random state. The
ranks send their parts through the relay, a thread on rank 0, so that saving adds no collective to a step.
"""
