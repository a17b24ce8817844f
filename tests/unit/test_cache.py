from ddpjob_operator.cluster.cache import Cache, own_uid
from ddpjob_operator.cluster.watches import Lag


def test_the_cache_never_goes_back_in_time():
    def version(uid, number):
        return {"metadata": {"uid": uid, "namespace": "a", "resourceVersion": str(number)}}

    cache = Cache(own_uid, lambda uid: None)
    for item in (version("updated", 10), version("updated", 9), version("missed", 3), version("new", 12)):
        cache.put(item)
    cache.remove(version("deleted", 11))
    for listed in (version("updated", 8), version("deleted", 5)):
        cache.put(listed)
    cache.keep_only({"updated", "deleted"}, "", list_version=8)
    assert cache.by_uid == {"updated": version("updated", 10), "new": version("new", 12)}


def test_a_watch_is_dead_when_it_misses_a_change_from_one_list_to_the_next():
    lag = Lag()
    lag.note_list({"changed": 5, "deleted": 6})
    lag.watched["changed"] = 5
    lag.note_list({"changed": 9, "new": 10})
    assert not lag.is_behind, "those may still be on their way"
    lag.watched["new"] = 10
    lag.note_list({"changed": 9, "new": 10})
    assert lag.is_behind
