"""How the processes of one node talk to their agent. No torch."""
