"""For tests that name objects as a checkpoint does, such as "model 0"."""

from ddpjob.state import capture as capturing
from ddpjob.state.keys import Key


def capture(cursor, objects):
    return capturing.capture(cursor, {Key.parse(name): item for name, item in objects.items()})
