"""A W&B script's rows always arrive, at their own steps, whatever else is logged and however it restarts."""

import multiprocessing
import os
import signal
import subprocess
import sys
from statistics import fmean

import numpy as np
import PIL.Image
import pytest
import torch
from loggers import wandb_records
from support import scripts
from support.backends import wandb_run
from support.waiting import wait_until
from support.wandb_server import serving

import busylog
from busylog import Bus, Metrics
from busylog.integrations import wandb
from busylog.integrations.wandb import _opening
from busylog.subscribers import WandB, WandBCall
from busylog.subscribers.wandb.riders import Place, Point, Riders, Room
from busylog.testing import Recorder

QUICK = {"x_file_stream_transmit_interval": 1}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    wandb.finish()


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setattr(_opening, "WandB", lambda **options: Recorder())


def column(rows, name, step="_step"):
    return [(row[step], row[name]) for row in rows if name in row]


def time_three(bus, step):
    for name in ("data", "forward", "backward"):
        with bus.timer(name, step):
            pass


def test_timers_guests_and_plain_events_take_no_row_from_the_next_attempt(monkeypatch, warned):
    if wandb.__version__.startswith("0.19."):
        pytest.skip("this SDK reads a table's artifact back, which the stand-in doesn't serve")
    with serving(monkeypatch) as service:
        for steps in (range(50), range(50, 100)):
            with wandb.init(id="a", resume="allow") as run:
                assert run.step == steps[0]
                for step in steps:
                    time_three(run.bus, step)
                    run.log({"loss": step}, step=step)
                run.bus.emit(Metrics({"tokens": 1}, 10_000 + step))
                with Bus.attach(run.bus.run_dir, name="eval") as guest:
                    guest.emit(Metrics({"loss": -step}, step - 40))
    assert [row["_step"] for row in service.rows] == list(range(100))
    assert column(service.rows, "loss") == [(step, step) for step in range(100)]
    assert column(service.rows, "loss_step", "busylog/step_of_eval") == [(9, -49), (59, -99)]
    assert max(column(service.rows, "forward", "busylog/step"))[0] > 90
    assert (service.runs["a"].summary["tokens"], warned()) == (1, [])


@pytest.mark.parametrize("numbered", [False, True])
def test_a_timer_at_every_step_keeps_up_with_a_row_at_every_fiftieth(numbered):
    count = 1000 if numbered else 12_000
    with wandb.init() as run:
        for step in range(count):
            with run.bus.timer("time", step):
                pass
            if step % 50 == 49:
                run.log({"loss": 1}, step=step if numbered else None)
    found, exact = wandb_run(run.bus.run_dir), dict(busylog.read(run.bus.run_dir).scalars("time"))
    curve = found.scalars("time")
    assert (len(curve), curve[-1][0]) == (count if numbered else count // 50, count - 1)
    for (before, _), (step, seconds) in zip([(-1, 0), *curve], curve, strict=False):
        assert seconds == pytest.approx(fmean(exact[each] for each in range(before + 1, step + 1)))


def test_riders_that_come_faster_than_rows_are_summed_up_in_bounded_room():
    riders, seated = Riders(), []
    for step in range(50_000):
        riders.add("step", "time", Point(place := Place(step, 0), place, step, 1.0 + step), is_timer=True)
    assert len(list(riders.waiting())) <= 2000
    for left in range(10, 0, -1):
        seated += [point for _, _, point in riders.take(Room(left, 50_000, 50_000, left == 1))]
    assert (seated[-1].step, bool(riders)) == (49_999, False)
    assert sum(point.value * point.weight for point in seated) == pytest.approx(50_000 * 50_001 / 2)


def test_the_row_counter_and_the_buss_steps_never_affect_each_other(no_sdk):
    def train(epochs, **how):
        with wandb.init(id="a", **how) as run:
            for epoch in epochs:
                for step in range(100 * epoch, 100 * epoch + 100):
                    with run.bus.timer("time", step):
                        pass
                run.log({"epoch": epoch})
                run.bus.emit(Metrics({"lr": 1}))
        found = busylog.read(run.bus.run_dir)
        return found.scalars("epoch"), [step for step, _ in found.scalars("time")], found.scalars("lr")[-1]

    train(range(3))
    assert train([3, 4], resume="must") == ([(n, n) for n in range(5)], list(range(500)), (499, 1))
    assert train([2], resume_from="a?_step=1") == ([(n, n) for n in range(3)], list(range(300)), (299, 1))


def test_a_bus_that_is_given_no_steps_follows_the_scripts_rows(no_sdk):
    with wandb.init(id="a") as run:
        for step in range(6):
            if step == 3:
                state = run.bus.state_dict()
            run.log({"loss": step}, step=step)
            run.bus.emit(Metrics({"lr": step}))
        run.bus.load_state_dict(state)
        run.log({"loss": 3}, step=3)
        run.bus.emit(Metrics({"lr": 3}))
    found = busylog.read("runs/a")
    assert found.scalars("loss") == found.scalars("lr") == [(step, step) for step in range(4)]
    assert {event.axis for event in found.events() if isinstance(event, Metrics)} == {"step"}


def test_a_restart_from_a_checkpoint_with_resume_in_the_environment(monkeypatch):
    monkeypatch.setenv("WANDB_RESUME", "allow")
    with serving(monkeypatch) as service:
        with wandb.init(id="a") as run:
            for step in range(20):
                time_three(run.bus, step)
                run.log({"loss": 1}, step=step)
                if step == 9:
                    state = run.bus.state_dict()
        with wandb.init(id="a") as run:
            run.bus.load_state_dict(state)
            for step in range(10, 25):
                time_three(run.bus, step)
                run.log({"loss": 2}, step=step)
    assert column(service.rows, "loss") == [(step, 1 + (step >= 10)) for step in range(25)]
    assert [step for step, _ in column(service.rows, "data", "busylog/step")] == list(range(25))


def test_scores_that_come_after_the_last_row_are_kept_and_synced(monkeypatch):
    with serving(monkeypatch) as service:
        with wandb.init(id="a") as run:
            run.log({"loss": 0})
        with Bus.attach("runs/a", name="eval") as guest:
            for step in range(3):
                guest.emit(Metrics({"score": step}, step))
        scripts.command("sync", "runs/a")
        assert column(service.rows, "score", "busylog/step") == [(0, 0), (1, 1), (2, 2)]
        with wandb.init(id="a", resume="must") as run:
            for _ in range(6):
                run.log({"loss": run.step})
    rows = column(service.rows, "loss") + column(service.rows, "loss_step", "busylog/step_of_owner")
    assert sorted(rows) == [(step, step) for step in range(7)]


def test_a_script_takes_its_name_back_from_a_rider():
    with wandb.init() as run:
        run.bus.emit(Metrics({"loss": -1}, 0, axis="epoch"))
        run.log({"other": 0})
        run.log_artifact(__file__)  # This sends the row.
        run.log({"loss": 1})
        run.bus.emit(Metrics({"loss": -2}, 1, axis="epoch"))
    found = wandb_run(run.bus.run_dir)
    assert (column(found.rows, "loss")[-1], found.scalars("loss_epoch")) == ((1, 1), [(1, -2)])


def test_a_call_does_not_change_how_a_plain_subscriber_makes_rows(run_dir):
    with Bus(run_dir, [WandB()], strict=True) as bus:
        bus.emit(WandBCall("commit", {}, 5))
        scripts.log(bus, [3, 1])
    assert wandb_run(run_dir).scalars("loss") == scripts.points([3, 1])


def task(run, number):
    run.log({"task": number})


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_pools_tasks_share_the_row_counter(method):
    with multiprocessing.get_context(method).Pool(2) as pool, wandb.init() as run:
        pool.starmap(task, [(run, number) for number in range(4)], chunksize=1)
        run.log({"after": 1})
        run.log_artifact(__file__)
    rows = wandb_run(run.bus.run_dir).rows
    assert [step for step, _ in column(rows, "task")] == [0, 1, 2, 3]
    assert (sorted(row["task"] for row in rows[:4]), column(rows, "after")) == ([0, 1, 2, 3], [(4, 1)])
    assert sorted(step for step, _ in busylog.read(run.bus.run_dir).scalars("task")) == [0, 1, 2, 3]


def test_a_script_that_ends_without_finish_waits_out_an_outage_and_says_so(run_dir, monkeypatch):
    source = f"""
        from busylog.integrations import wandb
        busylog.runtime.barrier.CLOSE_SECONDS = busylog.runtime.session._QUIET_SECONDS = 0.5
        wandb.init(settings={QUICK}).bus.flush()
        for step in range(10): wandb.log({{"loss": step}})
    """
    with serving(monkeypatch) as service:
        refused = []
        service.fault = lambda path, request: "loss" in str(request) and not refused.append(1) and 503
        with scripts.started(source, run_dir) as job:
            assert "waiting for" in job.stderr.readline()
            wait_until(lambda: len(refused) > 1)
            service.fault = lambda path, request: None
            scripts.finished(job)
    assert column(service.rows, "loss") == [(step, step) for step in range(10)]


def test_stop_in_wandb_interrupts_the_script(run_dir, monkeypatch):
    if not hasattr(wandb.Settings(), "stop_fn"):
        pytest.skip("this SDK can't be told whom to stop")
    source = f"""
        from busylog.integrations import wandb
        wandb.init(id="a", settings={QUICK}).log({{"loss": 1}})
        time.sleep(1000)
    """
    with serving(monkeypatch) as service:
        service.stopped.add("a")
        assert "KeyboardInterrupt" in scripts.run(source, run_dir, code=-signal.SIGINT).stderr
    assert (busylog.read("runs/a").status, column(service.rows, "loss")) == ("interrupted", [(0, 1)])


@pytest.mark.parametrize("status", [410, pytest.param(409, marks=pytest.mark.slow)])
def test_a_run_that_was_deleted_in_wandb_is_replayed_into_a_new_one(monkeypatch, warned, status):
    with serving(monkeypatch) as service:
        for attempt in range(3):
            with wandb.init(
                id="a", resume="allow", config={attempt: 1}, settings={"init_timeout": 15}
            ) as run:
                run.log({"loss": attempt} | ({} if attempt else {"best": 1}))
                run.summary.update({} if attempt else {"best": 99})
            if not attempt:
                service.deleted["a"] = status
                del service.runs["a"]
    [new] = (each for name, each in service.runs.items() if name != "a")
    assert (column(new.rows, "loss"), new.config) == ([(n, n) for n in range(3)], {"0": 1, "1": 1, "2": 1})
    assert new.summary["best"] == 99
    assert ["was deleted in W&B" in warning for warning in warned()] == [True]


@pytest.mark.slow
def test_an_offline_run_that_is_requeued_goes_on_once_synced(run_dir, monkeypatch):
    for steps in (range(3), range(3, 6)):
        with wandb.init(id="script", resume="allow") as run, Bus(run_dir, [WandB(id="plain")]) as bus:
            scripts.log(bus, steps)
            for step in steps:
                run.log({"loss": step / 2})
    folders = sorted(map(str, run_dir.parent.glob("**/offline-run-*")))
    with serving(monkeypatch) as service:
        for folder in folders:
            subprocess.run([sys.executable, "-m", "wandb", "sync", folder], check=True, env=os.environ)
    for name in ("script", "plain"):
        assert column(service.runs[name].rows, "loss") == scripts.points(range(6)), name


def test_whatever_the_drop_in_is_given_is_copied_then(no_sdk):
    layers, nested, best = [1, 2], {"sizes": [np.ones(2)]}, [1]
    with wandb.init(config={"layers": layers}) as run:
        run.config.update({"nested": nested})
        run.summary["best"] = best
        table = wandb.Table(["cell"], [[layers]])
        layers.append(3), nested["sizes"][0].fill(0), best.clear()
        run.log({"table": table})
        assert (run.config.layers, run.summary["best"]) == ([1, 2], [1])
    found = busylog.read(run.bus.run_dir)
    assert found.hparams == {"layers": [1, 2], "nested": {"sizes": [[1, 1]]}}
    assert "3" not in str(next(event.data for event in found.events() if isinstance(event, busylog.Table)))


def test_sixteen_bits_are_drawn_as_busylog_draws_them_from_any_source(no_sdk):
    levels = np.array([[0, 16384], [32768, 65535]], np.uint16)
    (picture := PIL.Image.fromarray(levels)).save("deep.png")
    with wandb.init() as run:
        run.bus.emit(busylog.Image("ours", picture))
        sources = {"pil": picture, "array": levels, "file": "deep.png"}
        run.log({name: wandb.Image(source) for name, source in sources.items()})
        run.log({"list": [wandb.Image(source) for source in sources.values()]})
    paths = [
        path
        for event in busylog.read(run.bus.run_dir).events()
        if isinstance(event, busylog.Image)
        for path in event.data
    ]
    assert [np.asarray(PIL.Image.open(path)).tolist() for path in paths] == [[[0, 64], [128, 255]]] * 7


def test_an_offline_run_sends_no_row_twice_after_a_kill(run_dir):
    source = """
        import psutil
        from busylog.integrations import wandb
        from busylog.subscribers.wandb import offline
        run = wandb.init(id="a", resume="allow")
        for step in range(run.step, run.step + 1100):
            run.log({"loss": step, "filler": "x" * 200})
        if step < 2000:
            wait_until(lambda: any(map(offline._rows_in, Path().rglob("run-a.wandb"))))
            for child in psutil.Process().children(recursive=True): child.kill()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    scripts.run(source, run_dir)
    records = (each for path in sorted(run_dir.parent.rglob("run-a.wandb")) for each in wandb_records(path))
    assert [each.history.step.num for each in records if each.HasField("history")] == list(range(2200))


def test_watch_takes_no_row_that_the_script_is_about_to_repeat(no_sdk):
    model = torch.nn.Linear(2, 1)
    with wandb.init() as run:
        states = [run.log({"loss": 1}, step=step) or run.bus.state_dict() for step in range(20)]
        run.bus.load_state_dict(states[9])
        run.watch(model, log_freq=1)
        model(torch.ones(2)).sum().backward()
    events = busylog.read(run.bus.run_dir).events()
    assert {event.step for event in events if isinstance(event, busylog.Histogram)} == {10}


def test_a_sync_knows_a_scripts_run_even_if_a_guest_logged_first(no_sdk):
    Bus("runs/a", []).close()
    with Bus.attach("runs/a") as guest:
        scripts.log(guest, range(20))
    with wandb.init(id="a", resume="allow") as run:
        run.log({"own": 1}, step=7)
    scripts.command("sync", run.bus.run_dir, "--to", "wandb")
    assert column(wandb_run(run.bus.run_dir).rows, "own") == [(7, 1)]


def test_a_sync_gives_guests_no_rows_of_a_script_that_was_killed_before_its_first(run_dir):
    bus = Bus(run_dir, [WandB(scripted=True)])
    bus.set_status("crashed")
    bus.close()
    with Bus.attach(run_dir) as guest:
        scripts.log(guest, range(20))
    scripts.command("sync", run_dir)
    assert (wandb_run(run_dir).rows, wandb_run(run_dir).summary["loss"]) == ([], 9.5)


def test_an_attempt_that_logs_nothing_uses_up_no_row(monkeypatch, capfd):
    with serving(monkeypatch) as service:
        for steps in (range(3), (), range(3, 5)):
            with wandb.init(id="a", resume="allow") as run:
                for step in steps:
                    run.log({"loss": step}, step=step)
    assert [(row["_step"], row.get("loss")) for row in service.rows] == [(step, step) for step in range(5)]
    assert "Tried to log" not in capfd.readouterr().err
