import asyncio

from ddpjob_operator.cluster import rate
from ddpjob_operator.cluster.rate import Priority


def test_past_the_burst_requests_wait_and_a_recovery_goes_first():
    async def play():
        limit, order = rate.RateLimit(per_second=100, burst=1), []
        limit.hold_off(0.2)

        async def request(priority):
            rate.priority.set(priority)
            await limit.acquire()
            order.append(priority)

        requests = asyncio.gather(
            *map(request, [Priority.BACKGROUND, Priority.START, Priority.START, Priority.RECOVERY])
        )
        await asyncio.sleep(0)
        assert (order, limit.is_busy) == ([], True)
        await requests
        assert not limit.is_busy
        return order

    assert asyncio.run(play()) == [Priority.RECOVERY, Priority.START, Priority.START, Priority.BACKGROUND]
