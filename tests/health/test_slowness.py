"""Real jobs show where the time goes. Figures are checked on made-up clocks, as real ones are noisy."""

import random
import textwrap
from contextlib import ExitStack

import msgspec
import pytest
from support import faults, jobs, scripts, simulated_gpu
from support.faults import line_of
from support.waiting import wait_until

import busylog
from busylog.health import slowness
from busylog.health.live.pace import Pace
from busylog.health.lost_time import Course, shared_out
from busylog.health.places import WAITING
from busylog.health.signs import Job, Report, Signs

LATER = "Path('later').exists()"


def slowed(job, **wanted):
    wait_until(
        lambda: sum(len(path.read_bytes().splitlines()) for path in job.run_dir.glob("attempts/*.pace")) > 5
    )
    (job.run_dir.parent / "later").touch()
    return job.until(kind="slow", **wanted)


@pytest.mark.parametrize("world", [2, 3])
def test_a_slow_loader_is_named_with_its_rank_and_line(run_dir, world):
    body = f"if rank == 1 and {LATER}: time.sleep(0.2)"
    with faults.job(run_dir, body, world=world, steps="itertools.count()") as job:
        found = slowed(job, rank=1)
    assert found["line"] == line_of(run_dir, "sleep(0.2)") and found["verdict"].startswith("From about step")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("gc.collect()", "in garbage collection"),
        ("recompile(step)", "in compiling"),
        ("time.sleep(0.2)", "in load"),
    ],
)
@pytest.mark.slow
def test_when_all_ranks_slow_down_the_cause_is_named_and_no_rank(run_dir, call, cause):
    before = """
        kept = [[] for _ in range(500_000)]
        def recompile(step):
            torch.compiler.reset()
            torch.compile(lambda x: sum(x.sin() * each for each in range(30)), backend="eager")(torch.ones(2))
    """
    before = textwrap.dedent(before) + ("recompile(0)" if "recompile" in call else "")
    with faults.job(run_dir, f"if {LATER}: {call}", world=2, before=before, steps="itertools.count()") as job:
        slowed(job)
        found = job.until(lambda found: found["verdict"].endswith(f"{cause}."))
    assert found["rank"] is None and "most of the extra time" in found["verdict"]


def periods_of(
    world, steps, delay=lambda rank, step: 0, timers=lambda rank: {}, usual=0.05, seed=0, look=0.1
):
    """Feeds the writer's side with the samples of a made-up job, in which the ranks wait for the slowest."""
    chance, pace, periods = random.Random(seed), Pace(0), []
    ranks, now, look_at = [Signs(rank, "host") for rank in range(world)], 0, 0
    for step in steps:
        delays = [delay(rank, step) for rank in range(world)]
        length = usual * chance.uniform(0.9, 1.1) + max(delays)
        now, ranks[0].step = now + length, step
        while look_at < now:
            look_at += look * chance.uniform(0.5, 1.5)
            for signs, own in zip(ranks, delays, strict=True):
                weights = [own, max(delays) - own, usual / 2, usual / 2]
                [label] = chance.choices(["load", "reduce" + WAITING, "forward", "optimize"], weights)
                pace.add(Report(signs, {label: look}, timers(signs.rank)))
        if period := pace.follow(ranks[0], now):
            periods.append(period)
    return Job(world=world, ranks=ranks), periods


@pytest.mark.parametrize("world", [2, 3, 64])
@pytest.mark.parametrize("last", [1400, 10**6], ids=["for a while", "for good"])
def test_the_onset_and_the_delay_are_measured(world, last):
    job, periods = periods_of(
        world, range(2000), lambda rank, step: 0.02 * (rank == 1 and 900 <= step < last)
    )
    found = slowness.slowdown(job, periods)
    assert ([each.rank for each in found.culprits], found.line) == ([1], "load")
    assert found.step == pytest.approx(900, abs=50) and found.extra_seconds == pytest.approx(0.02, rel=0.1)
    assert (" to " in found.verdict) == (last == 1400)


@pytest.mark.parametrize("seed", range(10))
def test_evaluations_a_slow_start_and_uneven_batches_blame_nobody(seed):
    def delay(rank, step):
        return (step < 20) * 0.2 + (rank == 0 and step % 300 == 299) * 30

    assert slowness.slowdown(*periods_of(4, range(2000), delay, seed=seed)) is None
    uneven = periods_of(
        4, range(2000), lambda rank, step: 0.04 * (step > 900 and step % 4 == rank), seed=seed
    )
    assert not slowness.slowdown(*uneven).culprits


def test_a_timer_blames_one_slow_device_and_never_those_that_wait_for_it():
    def with_timer(seconds):
        return slowness.slow_device(
            *periods_of(3, range(400), timers=lambda rank: {"pass": (seconds[rank], 1)})
        )

    found = with_timer([0.02, 0.03, 0.02])
    assert (found.culprits[0].rank, found.extra_seconds) == (1, pytest.approx(0.01))
    assert (
        with_timer([0.03, 0.02, 0.03])
        is with_timer([0.02, 0.021, 0.02])
        is with_timer([1e-5, 3e-5, 1e-5])
        is None
    )


def test_a_healthy_week_takes_a_few_megabytes():
    _, periods = periods_of(8, range(7 * 86400 // 20), usual=20, look=60)
    for period in periods:
        period.labels = [f"train.py:{100 + line} in train_one_epoch" for line in range(8)]
        period.usual, period.odd = [125] * 8, dict.fromkeys(range(4), [125] * 8)
    assert len(periods) > 4000 and sum(len(msgspec.json.encode(each)) for each in periods) < 4 << 20


def test_the_time_of_three_preemptions_is_shared_out():
    attempts = []
    for number, first in enumerate([0, 400, 800, 1200]):
        _, periods = periods_of(1, range(first, first + 500), lambda rank, step: 60 * (step == 50), usual=1)
        opened = 1000 * number
        moved = [
            msgspec.structs.replace(each, start=each.start + opened, end=each.end + opened)
            for each in periods
        ]
        attempts.append(Course(opened - 30, opened, moved[-1].end, moved))
    found = shared_out(attempts)
    assert sum(found.values()) == pytest.approx(attempts[-1].end)
    expected = {"training": 1700, "repeated": 300, "stalled": 60, "starting": 98, "down": 1350, "unknown": 0}
    assert found == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_real_preemptions_add_up_to_the_whole(run_dir):
    source = """
        bus, first = Bus(run_dir, []), int(sys.argv[2])
        for step in range(first, first + 100):
            time.sleep(0.02)
            log(bus, [step])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)
    """
    for first in (0, 30, 60):
        scripts.run(source, run_dir, first, code=-15)
    run = busylog.read(run_dir)
    seconds = run.why()["seconds"]
    assert sum(seconds.values()) == pytest.approx(run.attempts[-1].end - run.attempts[0].start, abs=2)
    assert min(seconds["training"], seconds["repeated"], seconds["starting"]) > 0 == seconds["unknown"]
    assert "repeating steps" in scripts.command("why", run_dir).stdout


@pytest.mark.slow
def test_on_the_simulator_a_rank_whose_kernels_are_slower_is_named(run_dir):
    source = """
        rank, world = join()
        with Bus(run_dir, []) as bus:
            for step in range(10**6):
                with bus.timer("time/forward", step, device="cuda"):
                    torch.cuda._sleep(10**8 * (3 if rank == 1 else 1))
                torch.cuda.synchronize()
                dist.barrier()
    """
    env = jobs.ENV | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port()), "WORLD_SIZE": "3"}
    with ExitStack() as stack:
        for rank in "012":
            options = {"launcher": simulated_gpu.LAUNCHER, "env": env | {"RANK": rank}}
            stack.enter_context(scripts.started(jobs.START + textwrap.dedent(source), run_dir, **options))
        found = faults.until(run_dir, lambda found: "GPU" in found["verdict"])
    assert (found["kind"], found["rank"], "'time/forward'" in found["verdict"]) == ("slow", 1, True)


def test_a_job_that_logs_once_an_epoch_trains_all_the_time():
    pace, signs = Pace(0), Signs(0, "host")
    for signs.step in (1, 2):
        assert pace.follow(signs, 1 + 15 * (signs.step + 1)) is None
    found = shared_out([Course(0, 0, 46, [pace.period])])
    assert (found["starting"], found["training"]) == (1, 45)
