"""The duties as the worker starts and ends them."""

from workhorse.worker.duties import Duties
from workhorse.worker.periodic import Periodic


class Maintenance(Duties):
    def tasks(self) -> list[Periodic]:
        return self.by_thread()[0]

    def awaits_recovery(self) -> bool:
        return self.rescue.awaits_recovery()

    def write_counts(self) -> None:
        self.finish()
