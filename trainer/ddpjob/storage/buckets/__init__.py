"""A job's output in S3, GCS or Azure: the client, the checkpoints there, and the mirror of all other files."""
