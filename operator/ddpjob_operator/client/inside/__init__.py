"""Looking into a running job, through its agents: stacks, profiles, a commit on request, and the debugger."""
