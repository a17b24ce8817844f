"""What the client raises."""


class Error(Exception):
    """Its text is for the user: one line for each problem, with the cause and the fix."""


class InvalidJob(Error):
    """A manifest or a spec that the API server would refuse."""


class JobNotFound(Error):
    pass


class Unreachable(Error):
    """The cluster does not answer just now."""


class Refused(Error):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
