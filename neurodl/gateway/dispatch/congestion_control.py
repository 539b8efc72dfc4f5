"""AIMD congestion control for the number of concurrent requests, and exponential backoff for retries."""

import random
import time

from neurodl.gateway.faults import Transient

# Small, so that an invalid API key or model name costs few requests.
INITIAL_WINDOW = 8
MAX_WINDOW = 128
INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 30.0
# An error other than a 429 may be permanent, so it gets few retries.
MAX_RETRIES = 6
# The delays before these retries add up to more than a minute, the period of most quotas.
MAX_THROTTLED_RETRIES = 9
MAX_RETRY_AFTER_SECONDS = 600.0


class AimdLimiter:
    """A window as in TCP: slow start until the first overload, then additive increase and multiplicative decrease."""

    def __init__(self) -> None:
        # The maximum number of requests in flight, rounded down.
        self.window: float = INITIAL_WINDOW
        self._is_slow_start = True
        self._last_decrease_time = 0.0
        self._throttle_count = 0
        # No request is sent before this time.
        self.resume_time = 0.0

    def record_success(self) -> None:
        self._throttle_count = 0
        # A small window grows no faster than the initial one, so that it does not overload the server at once.
        increase = 3 if self._is_slow_start else 1 / max(self.window, INITIAL_WINDOW)
        self.window = min(self.window + increase, MAX_WINDOW)

    def halve_window(self, sent_time: float, in_flight_count: int) -> bool:
        """Return False for a request sent before the last halving, whose overload is already handled."""
        self._is_slow_start = False
        if sent_time < self._last_decrease_time:
            return False
        self.window = max(min(self.window, in_flight_count) / 2, 1)
        self._last_decrease_time = time.monotonic()
        return True

    def record_throttle(self, sent_time: float, in_flight_count: int) -> int:
        """Halve the window, and return the number of consecutive rounds in which the server has throttled requests."""
        self._throttle_count += self.halve_window(sent_time, in_flight_count)
        return max(self._throttle_count, 1)


def get_retry_delay(error: Transient, failure_count: int) -> float | None:
    """Return the seconds to wait after `failure_count` failures of a request, or None to stop retrying."""
    if failure_count > (MAX_THROTTLED_RETRIES if error.throttled else MAX_RETRIES):
        return None
    if (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
        return None
    # Jitter keeps requests that failed together from being retried together.
    backoff = min(INITIAL_BACKOFF_SECONDS * 2 ** (failure_count - 1), MAX_BACKOFF_SECONDS) * random.uniform(0.75, 1)
    return max(backoff, error.retry_after or 0)
