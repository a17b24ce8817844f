"""PID 1 of a pod: launches, watches and restarts workers, holds their snapshots and serves /metrics."""
