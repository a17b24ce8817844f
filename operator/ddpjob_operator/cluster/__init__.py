"""The lifecycle on Kubernetes."""
