"""Caps on the time and memory of one call, for tests that feed a reader hostile input."""

import contextlib
import signal
import tracemalloc


@contextlib.contextmanager
def capped(seconds, memory=None):
    """Fails once the block has computed for `seconds`, or if it held more than `memory` bytes.

    Time on the CPU, unlike time on the clock, does not grow when the machine is busy.
    """

    def stop(*_):
        raise AssertionError(f"still running after {seconds} s on the CPU")

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    if memory:
        tracemalloc.start()
    try:
        yield
        if memory:
            assert tracemalloc.get_traced_memory()[1] <= memory
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
