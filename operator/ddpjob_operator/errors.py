"""The exceptions that the clients and the `ddpjob` command raise. All derive from `Error`."""


class Error(Exception):
    """The base class of the client's exceptions.

    Its text is written for the user. It has one line for each problem, with the cause and the fix. Any call of a
    `Client` can raise it when the cluster is out of reach or refuses the request.
    """


class InvalidJob(Error):
    """A job's manifest, spec or options are not valid, so the API server has refused them or would refuse them."""


class JobNotFound(Error):
    """There is no job of that name in the client's namespace, or among the jobs of a `LocalClient`."""


class Unreachable(Error):
    """The cluster does not answer just now."""


class Refused(Error):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
