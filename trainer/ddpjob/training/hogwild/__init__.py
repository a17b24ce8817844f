"""Hogwild: several processes train one model in shared memory, each with its own optimizer, and without locks."""

from ddpjob.training.hogwild.limits import refuse_unless_possible
from ddpjob.training.hogwild.process import Process
from ddpjob.training.hogwild.seat import Seat
from ddpjob.training.hogwild.supervisor import Seats, Supervisor

__all__ = ["Process", "Seat", "Seats", "Supervisor", "refuse_unless_possible"]
