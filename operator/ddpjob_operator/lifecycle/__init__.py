"""Pure decisions: (spec, status, observed nodes, time) -> (status, actions). No I/O and no clock."""
