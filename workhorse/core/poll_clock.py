"""How often a busy worker polls: as often as it can while polls stay a small part of its time."""

import time

# The time between two polls is so many times what the last one cost.
_SPACING = 40
_SPACING_WHEN_WOKEN = 15  # A notification says that there is something new to find.
_SPACING_OF_SETTLING = 8  # Settling many wide queues costs far more than the rest of a poll.
# Seconds
_SOONEST, _LATEST = 0.05, 0.5
FIRST_RETRY, _LONGEST_RETRY = 0.002, 0.1


class PollClock:
    """Its times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self._polled_at = self._poll_took = self._settling_took = 0.0
        self.retry_in = FIRST_RETRY  # The pause while another transaction holds a queue or a job that we need.

    def due_in(self, is_woken: bool) -> float:
        if is_woken:
            spacing = _SPACING_WHEN_WOKEN * self._poll_took
        else:
            spacing = max(_SPACING * self._poll_took, _SPACING_OF_SETTLING * self._settling_took, _SOONEST)
        return self._polled_at + min(spacing, _LATEST) - time.monotonic()

    def begin_poll(self) -> None:
        self._poll_took = self._settling_took = 0.0

    def note_reading(self, began_at: float) -> None:
        self._polled_at = time.monotonic()
        self._poll_took += self._polled_at - began_at

    def note_settling(self, began_at: float) -> None:
        self._settling_took = max(self._settling_took, time.monotonic() - began_at)

    def note_spare_slots(self) -> None:
        """The time spent on settling keeps no job waiting now, so it is no reason to poll less often."""
        self._settling_took = 0.0

    def end_poll(self, *, was_contended: bool) -> None:
        self.retry_in = min(2 * self.retry_in, _LONGEST_RETRY) if was_contended else FIRST_RETRY
