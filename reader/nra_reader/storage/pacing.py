"""How much work to keep in flight, from the round trip and the rate that are seen."""

import math
import time
from collections.abc import Callable

# Keeping twice as much in flight as the link holds fills it, and doubles the amount each round trip until it is full.
_GAIN = 2
_SHORTEST_PERIOD_SECONDS = 0.05
# The amount falls by at most this factor in one period, so that a pause in the training loop does not undo it.
_SLOWEST_FALL = 0.9
# After a server has refused or dropped a request, the amount does not grow for this long.
_HOLD_SECONDS = 30


class Pace:
    """Sizes the work in flight by Little's law: a link holds its rate times its round trip.

    The round trip is the lowest mean time that the work of any one period took. Time in a queue is thus left out, so a
    link that is full asks for no more. `in_flight` stays from `least` to `most`. The caller serializes the calls.
    """

    def __init__(self, least: int, most: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.in_flight = least
        self.most = most
        self._least = least
        self._clock = clock
        self._round_trip = math.inf
        self._held_until = -math.inf
        # The open period: when its first work started, how much has ended, and the seconds that this took in all.
        self._period_start: float | None = None
        self._ended = 0
        self._seconds = 0.0

    def record(self, seconds: float) -> None:
        """Count one piece of work that has just ended well, after this long."""
        now = self._clock()
        if self._period_start is None:
            self._period_start = now - seconds
        self._ended += 1
        self._seconds += seconds
        round_trip = min(self._round_trip, self._seconds / self._ended)
        elapsed = now - self._period_start
        if elapsed < max(round_trip, _SHORTEST_PERIOD_SECONDS):
            return
        wanted = max(_GAIN * self._ended / elapsed * round_trip, _SLOWEST_FALL * self.in_flight)
        most = self.in_flight if now < self._held_until else self.most
        self.in_flight = max(min(int(wanted), most), self._least)
        self._round_trip = round_trip
        self._period_start = now
        self._ended = 0
        self._seconds = 0.0

    def back_off(self) -> None:
        """Halve the work in flight, and keep it from growing for a while."""
        self.in_flight = max(self.in_flight // 2, self._least)
        self._held_until = self._clock() + _HOLD_SECONDS
