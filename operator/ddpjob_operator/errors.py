"""What the client raises."""


class Error(Exception):
    """A problem that the user can fix. Its message is one line, with the cause and the fix."""
