"""Pure decisions: (spec, status, observed nodes, now) -> (status, actions). No I/O and no clock."""
