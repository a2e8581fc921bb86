"""Real jobs of several processes, on gloo and loopback."""

import random
import textwrap

import pytest
from support import scripts
from support.backends import board_scalars, wandb_run
from support.jobs import ENV, START, by_hand, free_port, launcher, run_job, told, torchrun

import busylog
from busylog import Bus, Log, Metrics
from busylog.reduce.ranks import identity, protocol


def partial_steps(run_dir):
    return [event.step for event in busylog.read(run_dir).events() if getattr(event, "partial", False)]


TRAINING = """
    bus = Bus(run_dir, [TensorBoard(), WandB()], strict=True)  # Before the process group.
    rank, world = join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    train, losses = bus.tracker("train", reduce={"ranks": "sum", "rank": "last"}), []
    if rank == 0:
        bus.flush()  # Says nothing of step 0.
    for step in range(30):
        bus.set_step(step)
        if rank == 0:
            bus.state_dict()
        for _ in range(2):
            loss = model(torch.randn(rank + 1, 4)).square().mean()
            loss.backward()
            bus.emit(Metrics({"loss": loss}, step, reduce="mean", weight=rank + 1))
            losses.append(loss.item())
        bus.emit(Metrics({"plain": rank}))
        if rank == world - 1:
            bus.emit(Metrics({"pipeline": step}, reduce="mean"))
    values = {"both": 1 if rank == 0 else 3, f"only{rank}": rank, "ranks": 1, "rank": rank}
    train.update(dict(reversed(values.items())) if rank else values, 1 if rank == 0 else 9 / (world - 1))
    bus.emit(Log("for the writer", level="warning"))
    bus.emit(Log("chatter"))
    tell({"losses": losses, "result": train.emit(0, axis="epoch").result()})
    dist.destroy_process_group()
    bus.close()
"""


def check_training(run_dir, world):
    reports, run = told(run_dir, world), busylog.read(run_dir)
    total_weight = world * (world + 1)
    expected = [
        sum(sum(report["losses"][2 * step : 2 * step + 2]) * n for n, report in enumerate(reports, 1))
        / total_weight
        for step in range(30)
    ]
    assert run.scalars("loss") == [
        (step, pytest.approx(loss, rel=1e-12)) for step, loss in enumerate(expected)
    ]
    assert (run.scalars("pipeline"), run.scalars("plain")) == (
        [(s, s) for s in range(30)],
        [(s, 0) for s in range(30)],
    )
    result = {"both": 2.8, "ranks": world, "rank": 0} | {f"only{rank}": rank for rank in range(world)}
    assert [report["result"] for report in reports] == [result] * world
    assert (run.scalars("train/both"), partial_steps(run_dir)) == ([(0, 2.8)], [])
    lines = sorted((event.rank, event.message) for event in run.events() if isinstance(event, Log))
    assert lines == [(0, "chatter"), *((rank, "for the writer") for rank in range(world))]
    assert (len(list(run_dir.rglob("*tfevents*"))), len(wandb_run(run_dir).ids)) == (1, 1)
    assert len(board_scalars(run_dir, "rust")["loss"]) == 30


def test_exact_results_beside_ddp(run_dir):
    assert "busylog:" not in torchrun(TRAINING, run_dir).stderr
    check_training(run_dir, 2)


@pytest.mark.slow
def test_four_ranks_on_two_nodes(run_dir):
    port, source = free_port(), START + textwrap.dedent(TRAINING)
    first, second = (
        scripts.started(
            source, run_dir, launcher=launcher(2, "--nnodes=2", f"--node-rank={node}", port=port), env=ENV
        )
        for node in range(2)
    )
    with first as one, second as other:
        assert "busylog:" not in scripts.finished(one).stderr + scripts.finished(other).stderr
    check_training(run_dir, 4)


def test_under_slurm_the_store_comes_with_the_process_group(run_dir):
    source = """
        bus = Bus(run_dir, strict=True)
        dist.init_process_group("gloo", rank=bus.rank, world_size=2)
        bus.emit(Metrics({"loss": bus.rank + 1}, 0, reduce="sum"))
        dist.barrier()
    """
    first, second = by_hand(source, run_dir, 2, ("SLURM_PROCID", "SLURM_NTASKS"))
    with first as one, second as other:
        assert "busylog:" not in scripts.finished(one).stderr + scripts.finished(other).stderr
    assert busylog.read(run_dir).scalars("loss") == [(0, 3)]


@pytest.mark.slow
def test_spawn_with_no_batches_on_one_rank_and_a_dtensor(run_dir):
    source = f"""
        import torch, torch.distributed as dist
        def main(rank):
            from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            with Bus(run_dir, strict=True) as bus:
                mesh = init_device_mesh("cpu", (2,))
                for placement in (Partial(), Shard(0)):
                    part = DTensor.from_local(torch.ones(1), mesh, [placement])
                    for attempt in (lambda values: bus.emit(Metrics(values)), bus.tracker().update):
                        try: attempt({{"a": part}})
                        except EventError as error: assert "full_tensor" in str(error)
                        else: sys.exit(1)
                bus.emit(Metrics({{"norm": DTensor.from_local(torch.tensor(2.0), mesh, [Replicate()])}}))
                train = bus.tracker()
                for step in range(3 * rank):
                    train.update({{"mean": step}})
                    bus.emit(Metrics({{"loss": step}}, step, reduce="mean"))
                assert train.emit().result() == {{"mean": 1}}
                dist.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    scripts.run(source, run_dir, env=ENV)
    run = busylog.read(run_dir)
    assert (run.scalars("loss"), run.scalars("norm")) == ([(0, 0), (1, 1), (2, 2)], [(0, 2)])


@pytest.mark.parametrize("how", [pytest.param("SIGKILL", marks=pytest.mark.slow), "SIGSTOP"])
def test_a_dead_or_frozen_rank_delays_values_only_to_the_deadline(run_dir, how):
    source = f"""
        rank, world = join()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        bus = Bus(run_dir, rank_timeout=5)
        train, results = bus.tracker(), []
        dist.barrier()
        for step in range(2):
            if step == 0:
                model(torch.ones(4)).backward()
            bus.emit(Metrics({{"ranks": 1}}, step, reduce="sum"))
            bus.set_step(step + 1)
            train.update({{"rank": rank}})
            result = train.emit(step, axis="epoch").result()
            results.append([result["rank"], result.partial])
            if rank == 2:
                bus.flush()
                os.kill(os.getpid(), signal.{how})
        tell(results)
    """
    first, second, third = by_hand(source, run_dir, 3)
    with first as writer, second as other, third:
        errors = scripts.finished(writer).stderr
        scripts.finished(other)
    assert "rank 2 did not report" in errors and 'ranks="local"' in errors
    assert told(run_dir, 2) == [[[1, False], [0.5, True]]] * 2
    assert (busylog.read(run_dir).scalars("ranks"), partial_steps(run_dir)) == ([(0, 3), (1, 2)], [1, 1])


def test_with_the_stores_host_frozen_the_script_still_ends(run_dir):
    source = """
        rank, world = join()
        bus = Bus(run_dir, writer=1, rank_timeout=5)
        dist.barrier()
        bus.tracker().emit().result()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        sys.stdin.readline()
        for step in range(10):
            bus.emit(Metrics({"loss": step / 2}, step, reduce="mean"))
    """
    first, second = by_hand(source, run_dir, 2)
    with first as host, second as writer:
        scripts.wait_until_stopped(host.pid)
        scripts.finished(writer)
    run = busylog.read(run_dir)
    assert (run.status, run.scalars("loss")) == ("finished", scripts.points(range(10)))


def test_when_the_writer_dies_other_ranks_raise_and_print_their_errors(run_dir):
    source = """
        rank, world = join()
        bus = Bus(run_dir, writer=1, rank_timeout=1)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train = bus.tracker()
        train.update({"loss": 1.0})
        try: train.emit().result()
        except ReductionError: say("raised")
        bus.emit(Log("out of memory", level="error"))
        bus.close(2)
    """
    first, second = by_hand(source, run_dir, 2)
    with first as other, second:
        result = scripts.finished(other)
    assert result.stdout.endswith("raised\n")  # In some versions of torch, gloo prints a line first.
    assert "rank 0: out of memory" in result.stderr


@pytest.mark.slow
def test_an_elastic_restart_does_not_mix_with_the_last_attempt(run_dir):
    # The launcher's store, which survives the restart, is all that the bus needs.
    source = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        bus = Bus(run_dir)
        bus.rewind(1)
        train = bus.tracker(reduce="sum")
        train.update({"attempt": attempt})
        assert train.emit(attempt, axis="epoch").result() == {"attempt": 2 * attempt}
        if attempt == 0:
            if bus.rank == 1:
                bus.emit(Metrics({"loss": 100}, 1, reduce="sum"))
                bus.flush()
                os._exit(1)
            signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
            time.sleep(1000)
        bus.emit(Metrics({"loss": 1}, 1, reduce="sum"))
    """
    torchrun(source, run_dir, 2, "--max-restarts=1")
    assert (busylog.read(run_dir).scalars("loss"), partial_steps(run_dir)) == ([(1, 2)], [])


def test_lone_buses_local_trackers_checkpoints_and_spent_keys(run_dir):
    source = """
        rank, world = join()
        store = dist.distributed_c10d._get_default_store()
        dist.barrier()
        before = store.num_keys()
        if rank == 0:
            with Bus(run_dir / "alone", strict=True) as alone:
                log(alone, range(3))
        for name in ("first", f"named-by-rank-{rank}"):
            with Bus(run_dir / name, [], strict=True) as bus:
                if rank == 0:
                    local = bus.tracker("val", ranks="local")
                    local.update({"loss": 7})
                    assert local.emit().result() == {"loss": 7}
                train = bus.tracker(reduce="sum")
                for step in range(40):
                    train.update({"ranks": 1})
                    assert train.emit(step, axis="epoch").result() == {"ranks": 2}
                assert store.num_keys() < before + 15
                bus.flush()
                bus.emit(Metrics({"all": 1}, 0, reduce="sum"))
                bus.flush()
                if rank == 1: bus.emit(Metrics({"one": 1}, 0, axis="other", reduce="sum"))
                bus.flush()
                if rank == 0: wait_until(lambda: (bus.latest("all"), bus.latest("one")) == (2, 1))
                dist.barrier()
                for step in (0, 1, 2, 3):
                    bus.emit(Metrics({"loss": rank + step}, step, reduce="mean"))
                    if step == 1: state = bus.state_dict()
                bus.load_state_dict(state)
                bus.emit(Metrics({"loss": 10 + rank}, 2, reduce="mean"))
        if rank == 0: wait_until(lambda: store.num_keys() <= before + 1)
    """
    torchrun(source, run_dir)
    assert sorted(path.name for path in run_dir.iterdir()) == ["alone", "first", "named-by-rank-0"]
    for name in ("first", "named-by-rank-0"):
        assert busylog.read(run_dir / name).scalars("loss") == [(0, 0.5), (1, 1.5), (2, 10.5)]


def test_every_rank_can_write(run_dir):
    source = """
        rank, world = join()
        with Bus(run_dir, [WandB()], writer="all", strict=True) as bus:
            dist.barrier()
            bus.emit(Metrics({"own": rank}))
            bus.emit(Metrics({"shared": rank}, reduce="mean"))
    """
    torchrun(source, run_dir)
    for rank in range(2):
        run, offline = busylog.read(run_dir / f"rank{rank}"), wandb_run(run_dir / f"rank{rank}")
        assert (run.scalars("own"), run.scalars("shared")) == ([(0, rank)], [(0, 0.5)])
        assert (offline.info.run_group, {event.rank for event in run.events()}) == ("run", {rank})


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        ({"RANK": "3", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, None, (3, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, None, (0, 1)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}, None, (0, 2)),
        ({"SLURM_PROCID": "5", "SLURM_NTASKS": "8"}, 0, (0, 1)),
        ({"RANK": "-1", "WORLD_SIZE": ""}, None, (0, 1)),
    ],
)
def test_where_the_rank_comes_from(monkeypatch, variables, given, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert identity.find(given, 0, 30)[:2] == expected


def test_a_rank_that_does_not_write_checks_events_and_leaves_no_folder(run_dir):
    with Bus(run_dir, rank=1) as bus:
        bus.emit(Metrics({"loss": 1.0}))
        with pytest.raises(busylog.EventError):
            bus.emit(Metrics({"loss": "high"}))
    assert (run_dir.exists(), bus.stats().subscribers) == (False, {})


@pytest.mark.parametrize("seed", range(5))
def test_no_message_is_lost_however_the_writer_and_a_rank_interleave(monkeypatch, seed):
    from torch.distributed import HashStore

    monkeypatch.setattr(protocol, "_SEGMENT_SECONDS", -1)
    chance, store, received = random.Random(seed), HashStore(), set()
    receiver = protocol.Receiver(store, identity.Ranks())

    class Interrupted:
        def __getattr__(self, name):
            while chance.random() < 0.4:
                received.update(message.number for message in protocol.messages_in(receiver.collect()))
            return getattr(store, name)

    sender = protocol.Sender(Interrupted(), identity.Ranks())
    while not sender.find_writer():
        pass
    for number in range(200):
        while sender.listen() or not sender.send(protocol.Message(1, number)):
            pass
    received.update(message.number for message in protocol.messages_in(receiver.collect()))
    receiver.close()
    assert (received, store.num_keys()) == (set(range(200)), 1)


def test_ranks_that_run_far_apart_still_combine_exactly(run_dir):
    source = """
        rank, world = join()
        def in_turn(work):
            for turn in range(world):
                if turn == rank:
                    work()
                    wait_until(lambda: not bus.stats().queued)
                    if rank: wait_until(lambda: bus._live.loop.dispatcher.reducer._link.has_sent_all)
                dist.barrier()
        def checkpoint_in_mid_step():
            bus.emit(Metrics({"loss": rank}, 5, reduce="mean"))
            bus.state_dict()
            bus.emit(Metrics({"val": rank}, 5, reduce="mean"))
            bus.set_step(6)
        def go_back():
            log(bus, range(100))
            for step in range(3):
                bus.emit(Metrics({"back": rank}, step, reduce="mean"))
            bus.set_step(100)
        with Bus(run_dir, [], strict=True) as bus:
            in_turn(checkpoint_in_mid_step)
            in_turn(go_back)
            bus.set_step(110)
            state = bus.state_dict()
            if rank == 0: wait_until(lambda: not bus.stats().queued)
            dist.barrier()
            if rank == 1: bus.emit(Metrics({"pipeline": 1}, reduce="mean"))
        if rank == 0:
            with Bus(run_dir, []) as bus: bus.load_state_dict(state)
    """
    run_job(source, run_dir)
    run = busylog.read(run_dir)
    assert (run.scalars("val"), run.scalars("back")) == ([(5, 0.5)], [(step, 0.5) for step in range(3)])
    assert run.scalars("pipeline") == [(110, 1)]


@pytest.mark.slow
def test_a_writer_that_is_late_gets_the_result_too(run_dir):
    source = """
        rank, world = join()
        with Bus(run_dir, [], rank_timeout=2) as bus:
            train = bus.tracker()
            train.update({"rank": rank})
            if rank == 0: wait_until(lambda: bus.latest("rank"))
            tell(train.emit(0).result())
    """
    run_job(source, run_dir)
    assert (told(run_dir, 2), busylog.read(run_dir).scalars("rank")) == ([{"rank": 1}] * 2, [(0, 1)])


def test_a_rare_tracker_is_still_matched_after_many_windows_of_another(run_dir):
    source = """
        rank, world = join()
        with Bus(run_dir, [], strict=True) as bus:
            train, val, test, results = bus.tracker("train"), bus.tracker("val"), bus.tracker("test"), []
            for lap in range(2):
                for step in range(1001):
                    train.update({"loss": 1})
                    train.emit(1001 * lap + step)
                for tracker, step in ((val, None), (test, 0)):
                    tracker.update({"loss": rank + lap})
                    results.append(tracker.emit(step, axis="epoch").result(60)["loss"])
        tell(results)
    """
    assert "busylog:" not in run_job(source, run_dir)
    assert told(run_dir, 2) == [[0.5, 0.5, 1.5, 1.5]] * 2
    assert busylog.read(run_dir).scalars("val/loss") == [(0, 0.5), (0, 1.5)]
