"""Which samples form which step, and how they get to the device."""
