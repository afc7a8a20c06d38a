"""Counts of work and of memory, which are the same on any machine under any load."""

import contextlib
import gc
import sys
import threading
import tracemalloc


@contextlib.contextmanager
def tracing_memory():
    """With no garbage collector, so that what is caught in a cycle shows."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


def peak_bytes(function):
    with tracing_memory():
        function()
        return tracemalloc.get_traced_memory()[1]


def work_of(function):
    """The lines of Python that it runs, in new threads too, and one more for each 64 bytes that they allocate."""
    work = held = 0

    def trace(frame, event, argument):
        nonlocal work, held
        now, peak = tracemalloc.get_traced_memory()
        work += 1 + max(peak - held, 0) // 64
        held = now
        tracemalloc.reset_peak()
        return trace

    with tracing_memory():
        threading.settrace(trace)
        sys.settrace(trace)
        try:
            function()
        finally:
            sys.settrace(None)
            threading.settrace(None)
    return work


def growth(function, size):
    """How many times the work grows when the size does four times: 4 if it is linear, and up to 16 if quadratic."""
    function(2)  # what is done only once is not counted
    return work_of(lambda: function(4 * size)) / work_of(lambda: function(size))
