"""A rank that is only busy is waited for, one that waits for you is not, and a task need not be a rank."""

import pytest
from support import scripts
from support.backends import board_scalars, csv_scalars, wandb_run
from support.jobs import by_hand, run_job, told

import busylog

SRUN = ("SLURM_PROCID", "SLURM_NTASKS")


@pytest.mark.parametrize("slow", [0, 1])
@pytest.mark.slow
def test_a_rank_that_saves_for_longer_than_the_timeout_is_waited_for(run_dir, slow):
    source = f"""
        rank, world = join()
        with Bus(run_dir, [Csv()], rank_timeout=2, strict=True) as bus:
            train = bus.tracker()
            train.emit(0).result()
            train.update({{"loss": [0.2, 1.0][rank]}})
            if rank == {slow}: time.sleep(9)  # Longer than every limit that the timeout sets.
            bus.emit(Metrics({{"mean": rank}}, 1, reduce="mean"))
            bus.set_step(2)
            tell(train.emit(2).result()["loss"])
    """
    run_job(source, run_dir)
    assert told(run_dir, 2) == [0.6, 0.6]
    found = csv_scalars(run_dir / "metrics.csv")
    assert (found["loss"], found["mean"]) == ([(2, 0.6)], [(1, 0.5)])


@pytest.mark.parametrize(
    "meanwhile", ["dist.barrier()", "bus.tracker('other').emit(0).result()"], ids=range(2)
)
def test_a_rank_that_waits_for_you_is_not_waited_for_and_no_backend_calls_that_whole(run_dir, meanwhile):
    source = f"""
        rank, world = join()
        with Bus(run_dir, [Csv(), TensorBoard(), WandB()], rank_timeout=2) as bus:
            (train := bus.tracker()).emit(0).result()
            if rank == 1:
                train.update({{"loss": 1.0}})
                began = time.monotonic()
                assert train.emit(0).result().partial and time.monotonic() - began < 29
            {meanwhile}
    """
    run_job(source, run_dir)
    for found in (csv_scalars(run_dir / "metrics.csv"), board_scalars(run_dir)):
        assert ("loss" in found, found["loss/partial"]) == (False, [(0, 1)])
    run = busylog.read(run_dir)
    assert wandb_run(run_dir).scalars("loss/partial") == run.scalars("loss/partial") == [(0, 1)]
    assert "loss" not in {*run.summary, *run.to_pandas()["name"]}


def test_tasks_of_one_srun_with_folders_of_their_own_are_whole_runs(run_dir):
    source = """
        busylog.reduce.ranks.tasks.WAIT_SECONDS = 0.1
        task = int(os.environ["SLURM_PROCID"])
        with Bus(run_dir / str(task), [Csv()], strict=True) as bus:
            log(bus, range(3))
            bus.emit(Metrics({"mean": task}, reduce="mean"))
            (train := bus.tracker()).update({"task": task})
            assert train.emit().result() == {"task": task}
    """
    first, second = by_hand(source, run_dir, 2, SRUN)
    with first as one, second as other:
        assert scripts.finished(one).stderr + scripts.finished(other).stderr == ""
    for task in range(2):
        found = csv_scalars(run_dir / str(task) / "metrics.csv")
        assert (found["loss"], found["mean"], found["task"]) == (scripts.points(range(3)), *[[(2, task)]] * 2)


@pytest.mark.parametrize(
    ("folder", "if_exists", "writers"),
    [("''", "resume", "run"), ("''", "error", "run"), ("''", "new", "run-2"), ("str(rank)", "new", "run/0")],
    ids=["shared", "must be new", "numbered", "own"],
)
def test_a_task_that_took_itself_for_a_run_is_a_rank_once_there_is_a_group(
    run_dir, folder, if_exists, writers
):
    source = f"""
        busylog.reduce.ranks.tasks.WAIT_SECONDS = 0.1
        rank = int(os.environ["SLURM_PROCID"])
        if rank == 0: wait_until(Path("opened").exists)
        bus = Bus(run_dir / {folder}, [Csv()], if_exists="{if_exists}", strict=True)
        Path("opened").touch()
        dist.init_process_group("gloo", rank=bus.rank, world_size=2)
        (train := bus.tracker()).update({{"loss": rank}})
        bus.emit(Metrics({{"rank": rank}}, 0))
        tell(train.emit(0).result()["loss"])
        bus.close()
    """
    if writers == "run-2":
        busylog.Bus(run_dir, []).close()
    first, second = by_hand(source, run_dir, 2, SRUN)
    with first as one, second as other:
        assert "busylog" not in scripts.finished(one).stderr + scripts.finished(other).stderr
    found = csv_scalars(run_dir.parent / writers / "metrics.csv")
    assert (told(run_dir, 2), found["loss"], found["rank"]) == ([0.5, 0.5], [(0, 0.5)], [(0, 0)])


def test_a_rank_that_never_logs_holds_no_value_back_for_good(run_dir):
    source = """
        rank, world = join()
        with Bus(run_dir, [], rank_timeout=1) as bus:
            for step in range(40 if rank == 0 else 0):
                bus.emit(Metrics({"loss": 1}, step, reduce="mean"))
            wait_until(lambda: (run_dir / "journal.busylog").exists() and
            busylog.read(run_dir).scalars("loss/partial"))
    """
    run_job(source, run_dir)
    assert len(busylog.read(run_dir).scalars("loss")) == 40


def test_a_task_that_shares_a_folder_and_joins_no_group_is_not_ok(run_dir):
    source = """
        busylog.reduce.ranks.tasks.WAIT_SECONDS = 100
        log(bus := Bus(run_dir, []), [0])
        print(bus.close().problems)
    """
    first, second = by_hand(source, run_dir, 2, SRUN)
    with first as one, second as other:
        assert (scripts.finished(one).stdout, "wrote nothing" in scripts.finished(other).stdout) == (
            "()\n",
            True,
        )
