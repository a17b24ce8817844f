"""What processes say to each other: agent and operator, and worker and agent. No torch."""
