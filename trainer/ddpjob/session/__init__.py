"""What every way in shares: the group, restoring, safe points, cadence and reports."""
