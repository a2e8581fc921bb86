"""Checkpoints, flushes and restarts in a job of several ranks, and on clocks that are wrong."""

import signal

import pytest
from support import scripts
from support.jobs import by_hand, run_job, told

import busylog
from busylog import Bus, Metrics
from busylog.reduce.ranks import identity


def test_the_writer_alone_flushes_whole_values_while_the_rest_wait_in_a_collective(run_dir):
    source = """
        rank, world = join()
        with Bus(run_dir, [], strict=True) as bus:
            for step in range(6):
                for micro_batch in range(2):
                    bus.emit(Metrics({"loss": step + rank + micro_batch}, step, reduce="mean"))
                if rank == 0:
                    bus.flush()
                    assert read(run_dir).scalars("loss")[-1] == (step, step + 1.5)
                bus.emit(Metrics({"after": rank}, reduce="mean"))  # The others give it before the flush ends.
                if step % 2 and rank == 1:
                    bus.set_step(step + 1)
                dist.barrier()
            if rank == 2:
                bus.emit(Metrics({"pipeline": 1}, 6, reduce="mean"))
            bus.set_step(6)
            bus.state_dict()
            bus.flush(subscribers=False)
            dist.barrier()
            if rank == 0:
                bus.flush(subscribers=False)
                assert read(run_dir).scalars("pipeline") == [(6, 1)]
            dist.barrier()
    """
    assert run_job(source, run_dir, 3) == ""
    run = busylog.read(run_dir)
    assert run.scalars("loss") == [(step, step + 1.5) for step in range(6)]
    assert run.scalars("after") == [(step, 1) for step in range(6)]


def test_a_hole_before_a_checkpoint_is_named_at_the_resume(run_dir, warned):
    source = """
        rank, world = join()
        bus = Bus(run_dir, [])
        for step in range(10):
            log(bus, [step])
            if step < 7 or rank == 0:
                bus.emit(Metrics({"mean": 1}, step, reduce="mean"))
            if step == 6:
                bus.flush()
                dist.barrier()
                if rank: os.kill(os.getpid(), signal.SIGSTOP)
        tell(bus.state_dict())
        wait_until(lambda: len(read(run_dir).scalars("loss")) == 10)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    first, second = by_hand(source, run_dir, 2)
    with first as writer, second:
        scripts.finished(writer, -signal.SIGKILL)
    with Bus(run_dir, []) as bus:
        bus.load_state_dict(told(run_dir, 1)[0])
    [warning] = warned()
    assert "the run lacks reduced values from step 7 to 9." in warning


def test_either_rank_may_close_its_bus_and_build_another(run_dir):
    source = """
        rank, world = join()
        bus = Bus(run_dir, [])
        for step in range(6):
            bus.emit(Metrics({"ranks": 1}, step, reduce="sum"))
            if rank == 0:
                wait_until(lambda: bus.flush().ok)
            dist.barrier()
            if (step, rank) in ((1, 1), (3, 0)):
                bus.close(1 if rank == 0 else None)
                bus = Bus(run_dir, [])
            dist.barrier()
        bus.close()
        dist.barrier()
    """
    assert "busylog" not in run_job(source, run_dir, 2)
    assert busylog.read(run_dir).scalars("ranks") == [(step, 2) for step in range(6)]


SHIFTED_CLOCK = """
        real, shift = time.time, 0
        for module in [time, *(each for name, each in sys.modules.items() if name.startswith("busylog"))]:
            if getattr(module, "time", None) is real: module.time = lambda: real() + shift
        def train(bus, steps):
            for step in steps: bus.emit(Metrics({"loss": step / 2}, step, reduce="mean"))
"""


@pytest.mark.parametrize(
    "source",
    [
        """
        with Bus(run_dir, []) as bus:
            train(bus, range(20))
            bus.rewind(10)
            shift = -5
            train(bus, range(10, 30))
        """,
        """
        with Bus(run_dir, []) as bus:
            train(bus, range(10))
            state = bus.state_dict()
        for shift, end in ((-60, 20), (60, 25), (-120, 30)):
            with Bus(run_dir, []) as bus:
                bus.load_state_dict(state)
                train(bus, range(10, end))
        """,
    ],
    ids=["after a rewind", "between attempts"],
)
def test_a_clock_that_goes_back_loses_and_doubles_nothing(run_dir, source):
    scripts.run(SHIFTED_CLOCK + source, run_dir)
    assert busylog.read(run_dir).scalars("loss") == scripts.points(range(30))


SRUN = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        (SRUN | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}, 0),
        (SRUN | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "4"}, None),
        (SRUN | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, None),
    ],
    ids=["a task of its own", "salloc", "srun --pty"],
)
def test_a_lone_process_under_slurm_waits_for_no_rank(run_dir, monkeypatch, warned, variables, rank):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Bus(run_dir, [], rank=rank, strict=True, rank_timeout=1000) as bus:
        (tracker := bus.tracker()).update({"loss": 1})
        assert tracker.emit().result(60) == {"loss": 1}
        bus.emit(Metrics({"mean": 1}, 0, reduce="mean"))
        bus.flush()
    assert (busylog.read(run_dir).scalars("mean"), warned()) == ([(0, 1)], [])


def test_mpich_ranks_come_before_slurms(monkeypatch):
    for name, value in (SRUN | {"PMI_RANK": "2", "PMI_SIZE": "8"}).items():
        monkeypatch.setenv(name, value)
    assert identity.find(None, 0, 30)[:2] == (2, 8)


def test_values_that_can_reach_no_writer_are_warned_of(run_dir, warned):
    with Bus(run_dir, rank=1) as bus:
        bus.emit(Metrics({"loss": 1}, 0, reduce="mean"))
    assert "reach no writer" in warned()[0] and "init_process_group" in warned()[0]
    assert bus.stats().shed == 1


CASES = """
    rank, world = join()
    def give(name, step): bus.emit(Metrics({name: 1}, step, reduce="sum"))
    def after_the_writer():
        if rank == 0: wait_until(lambda: not bus.stats().queued)
        dist.barrier()

    def uneven_batches(pause):
        for batch in range(2 + rank):
            time.sleep(0.25)  # A slow batch.
            give("a", 5)
        pause()
    def uneven_flush(): uneven_batches(bus.flush)
    def uneven_checkpoint(): uneven_batches(bus.state_dict)
    def step_again():
        give("a", 2); bus.flush(); bus.rewind(2); give("a", 2); give("a", 3)
    def both_sides_of_a_checkpoint():
        if rank: after_the_writer()
        give("a", 2); state = bus.state_dict(); give("b", 2); give("a", 3)
        if not rank: after_the_writer()
        bus.flush(); bus.load_state_dict(state)
    def epochs():
        for epoch in range(2):
            for step in range(3):
                if rank == 0 and (epoch, step) == (1, 2): time.sleep(0.5)  # A slow step.
                give("a", step)
                if rank == 0 and (epoch, step) == (1, 0): bus.flush()
        bus.flush()
    def rewound_on_another_rank():
        if rank: after_the_writer()
        for steps in (range(6), range(3, 8)):
            if steps[0]: bus.rewind(3)
            for step in steps: give("a", step) if rank else bus.set_step(step)
        if not rank: after_the_writer()

    for case in sys.argv[2:]:
        with Bus(run_dir / case, [], strict=True) as bus:
            globals()[case]()
        dist.barrier()
"""


def test_pauses_and_rewinds_beside_ranks_that_are_out_of_step(run_dir):
    expected = {
        "uneven_flush": [(5, 5)],
        "uneven_checkpoint": [(5, 5)],
        "step_again": [(2, 2), (3, 2)],
        "both_sides_of_a_checkpoint": [(2, 2)],
        "epochs": [(0, 2), (0, 2), (1, 2), (1, 2), (2, 2), (2, 2)],
        "rewound_on_another_rank": [(step, 1) for step in range(8)],
    }
    assert run_job(CASES.replace("sys.argv[2:]", str(list(expected))), run_dir, 2) == ""
    assert {case: sorted(busylog.read(run_dir / case).scalars("a")) for case in expected} == expected
    assert busylog.read(run_dir / "both_sides_of_a_checkpoint").scalars("b") == []


def test_steps_that_start_again_are_no_hole(run_dir, warned):
    source = """
        bus = Bus(run_dir, [])
        for step in (*range(10), *range(4)):
            bus.emit(Metrics({"loss": 1}, step, reduce="mean"))
            if step == 9: Path("told0.json").write_text(__import__("json").dumps(bus.state_dict()))
        bus.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    with Bus(run_dir, []) as bus:
        bus.load_state_dict(told(run_dir, 1)[0])
    assert warned() == []


def test_events_that_died_with_their_job_before_its_mark_are_named(run_dir, warned):
    source = """
        log(bus := Bus(run_dir, []), range(5))
        bus.flush()
        busylog.journal.writer.JournalWriter.append = lambda *_: time.sleep(1000)  # A slow disk.
        log(bus, range(5, 8))
        Path("told0.json").write_text(__import__("json").dumps(bus.state_dict()))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    with Bus(run_dir, []) as bus:
        bus.load_state_dict(told(run_dir, 1)[0])
    assert ["lacks events from step 5 to 7." in warning for warning in warned()] == [True]
