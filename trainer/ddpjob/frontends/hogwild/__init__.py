"""Hogwild: several processes train one model in shared memory, each with its own optimizer, and without locks."""

from ddpjob.frontends.hogwild.limits import refuse_unless_possible
from ddpjob.frontends.hogwild.process import Process
from ddpjob.frontends.hogwild.seat import Seat
from ddpjob.frontends.hogwild.supervisor import Seats, Supervisor

__all__ = ["Process", "Seat", "Seats", "Supervisor", "refuse_unless_possible"]
