"""Our side of each row, through the public interface. Each function returns a dict of figures.

One that returns no `seconds` is given those of its whole process.
"""

import time


def timed(function, *arguments, **keywords):
    """The result, and the CPU seconds that it took."""
    started = time.process_time()
    return function(*arguments, **keywords), time.process_time() - started
