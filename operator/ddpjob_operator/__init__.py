"""Manages DDPJobs, on a cluster or on this machine. Never imports torch."""
