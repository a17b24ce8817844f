import collections
import dataclasses

from ddpjob.frontends.loop.data.transfer import map_leaves

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def test_nested_batches_keep_their_types_and_the_original_is_left_alone():
    def nested(n):
        return collections.UserDict(a=[n, (n,)], b=Pair(n, Box({"c": n})))

    original = nested(1)
    changed = map_leaves(original, lambda leaf: leaf + 1)
    assert (changed, original) == (nested(2), nested(1))
    assert (type(changed), type(changed["b"])) == (collections.UserDict, Pair)
