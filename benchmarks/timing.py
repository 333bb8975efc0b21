"""Times one function."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

# Calls are timed in runs of about this many seconds, so that reading the clock costs nothing.
_RUN = 5e-4


def median_seconds(function: Callable, arguments: Sequence[tuple], budget: float) -> float:
    """The median time of a call, rotating among the arguments. The first fifth of the budget warms up."""
    rotation = itertools.cycle(arguments)

    def sample(calls: int, seconds: float, least: int) -> float:
        times, end = [], time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < end:
            chosen = list(itertools.islice(rotation, calls))
            start = time.perf_counter()
            for each in chosen:
                function(*each)
            times.append((time.perf_counter() - start) / calls)
        return statistics.median(times)

    return sample(max(1, round(_RUN / sample(1, budget / 5, 1))), budget * 4 / 5, 3)


def least_seconds(function: Callable[[], object], budget: float) -> float:
    """The least time of a call, for work on one core. Processor time counts if it is less, as on a busy machine."""
    calls, least, end = 1, float("inf"), time.process_time() + budget
    while least == float("inf") or time.process_time() < end:
        wall, busy = time.perf_counter(), time.process_time()
        for _ in range(calls):
            function()
        wall, busy = time.perf_counter() - wall, time.process_time() - busy
        least = min(least, min(wall, busy or wall) / calls)
        calls = max(1, round(budget / 10 / least))
    return least
