"""The status is true however a script's wrapper hides its error."""

import pytest
from support import scripts
from support.backends import wandb_run

import busylog


def ending_of(run_dir):
    run = busylog.read(run_dir)
    return run.status, run.attempts[-1].error


def test_an_error_under_hydra(run_dir):
    source = """
        import hydra
        del sys.argv[1:]
        @hydra.main(version_base=None)
        def main(config):
            log(Bus(run_dir, [WandB()]), range(3))
            raise ValueError("no data")
        main()
    """
    scripts.run(source, run_dir, code=1)
    assert (ending_of(run_dir), wandb_run(run_dir).exit_code) == (("failed", "ValueError: no data"), 1)
    assert "in main" in busylog.read(run_dir).attempts[-1].traceback


@pytest.mark.parametrize(
    ("source", "code", "ending"),
    [
        ("try: 1 / 0\nexcept Exception: sys.exit(1)", 1, ("failed", "ZeroDivisionError: division by zero")),
        ("try: 1 / 0\nexcept Exception: sys.exit(0)", 0, ("finished", None)),
        ("raise SystemExit(3)", 3, ("failed", "SystemExit: 3")),
        ("sys.exit(3)", 3, ("failed", "SystemExit: 3")),
        ("sys.exit()", 0, ("finished", None)),
        ("exit('no data')", 1, ("failed", "SystemExit: no data")),
        ("try: sys.exit(1)\nexcept SystemExit as error: assert error.code == 1", 0, ("finished", None)),
        (
            "(other := threading.Thread(target=sys.exit, args=[1])).start(); other.join()",
            0,
            ("finished", None),
        ),
        (
            "try: raise KeyboardInterrupt\nexcept BaseException: sys.exit(1)",
            1,
            ("interrupted", "KeyboardInterrupt"),
        ),
    ],
    ids=range(9),
)
def test_an_exit_counts_only_if_it_ends_the_script(run_dir, source, code, ending):
    scripts.run(f"bus = Bus(run_dir, [])\n{source}", run_dir, code=code)
    assert ending_of(run_dir) == ending


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_error_in_a_child_that_owns_a_run(run_dir, method):
    source = """
        import multiprocessing
        def train(name):
            Bus(run_dir / name, [])
            assert name == "good"
        if __name__ == "__main__":
            try: raise KeyError("the parent's")
            except KeyError:
                for name in ("good", "bad"):
                    child = multiprocessing.get_context(sys.argv[2]).Process(target=train, args=[name])
                    child.start(), child.join()
    """
    scripts.run(source, run_dir, method)
    assert [ending_of(run_dir / name)[0] for name in ("good", "bad")] == ["finished", "failed"]


def test_an_exit_that_was_imported_by_name_before_the_bus_counts(run_dir):
    scripts.run("from sys import exit\nBus(run_dir, [])\nexit('no data')", run_dir, code=1)
    assert busylog.read(run_dir).attempts[-1].error == "SystemExit: no data"
