"""A worker's side of the database with no threads, so that a test decides when it acts."""

from workhorse.core.claim import Claimer, Room
from workhorse.core.exchange import Exchange
from workhorse.model.queues import Served


class ByHand:
    def __init__(self, store, names, served=None, *, worker_id=999, label="by hand", retry_delay=0):
        self.claimer = Claimer(worker_id, label, names, Served.of(served))
        self.exchange = Exchange(store, self.claimer, retry_delay)

    def poll(self, wanted, outcomes=()):
        return self.exchange.run(outcomes, Room(wanted), is_poll=True)

    def trade(self, outcomes, wanted):
        """An exchange that polls only if it sees the need itself."""
        return self.exchange.run(outcomes, Room(wanted))
