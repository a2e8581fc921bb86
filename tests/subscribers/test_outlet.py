"""The console changes neither a script's exit code nor when it exits."""

import pytest
from support import scripts

BUFFERED = {"PYTHONUNBUFFERED": ""}
SOURCE = """
    bus = Bus(run_dir, [Console(every=0)], strict=True)
    log(bus, [0])
    bus.flush()
    sys.stdin.readline()
    log(bus, range(1, 20_000))
    bus.flush(None)
    print("the script's own")
    sys.exit(3)
"""


@pytest.mark.parametrize("reader", ["leaves", "stalls"])
def test_a_reader_that_stops_reading(run_dir, reader):
    with scripts.started(SOURCE, run_dir, env=BUFFERED) as process:
        assert process.stdout.readline() == "step 0  loss 0\n"
        if reader == "leaves":
            process.stdout.close()
        process.stdin.close()
        assert process.wait(60) == 3
        errors = process.stderr.read()
        if reader == "stalls":
            *lines, own = process.stdout.read().splitlines()
            assert own == "the script's own"
            skipped = f"{19_999 - len(lines):,} lines skipped"
            assert errors == f"busylog: Console: {skipped}, as the output was not being read\n"
        else:
            assert errors == ""


def test_lines_keep_their_place_among_the_scripts_own(run_dir):
    source = """
        with Bus(None) as bus:
            print("before")
            log(bus, [1])
        print("after")
    """
    assert scripts.run(source, run_dir, env=BUFFERED).stdout == "before\nstep 1  loss 0.5\nafter\n"
