import sys


def work_of(call):
    """How many of busylog's functions it calls, and how many functions in C."""
    counts = {"call": 0, "c_call": 0}

    def count(frame, event, argument):
        if event in counts and frame.f_globals["__name__"].startswith("busylog"):
            counts[event] += 1

    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
    return counts["call"], counts["c_call"]
