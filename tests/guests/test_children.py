"""A child process logs through its parent's bus: inherited, pickled, or found with `current`."""

import pickle

import pytest
from support import scripts
from support.backends import csv_scalars
from support.scripts import log, points

import busylog
from busylog import Bus
from busylog.reduce.ranks.identity import Ranks
from busylog.runtime.roles import REPLAY
from busylog.runtime.session import Session


def by_guest(run_dir, name):
    events = (each for each in busylog.read(run_dir).events() if name in getattr(each, "values", ()))
    return sorted((each.guest or "", each.step) for each in events)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_logs_however_it_gets_the_bus_and_however_it_ends(run_dir, method):
    source = """
        import multiprocessing
        def given(bus):
            bus.rewind(0)
            bus.emit(Metrics({"loss": 1.0}))
            bus.rewind(0)
        def found():
            with busylog.current().timer("loss", 2): pass
            os._exit(0)
        def silent(bus):
            assert bus.enabled and busylog.current() is bus and bus.flush().ok
            assert threading.active_count() == 1
        def task(bus, step): log(bus, [step])
        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[2])
            with context.Pool(1) as pool, Bus(run_dir, [Csv()], strict=True) as bus:
                log(bus, [7])
                bus.flush()
                children = [context.Process(None, given, "given", [bus])]
                children.append(context.Process(None, found, "found"))
                children.append(context.Process(target=silent, args=[bus]))
                for child in children: child.start()
                for child in children: child.join()
                assert [child.exitcode for child in children] == [0, 0, 0]
                pool.starmap(task, [(bus, 3), (bus, 4)])
                assert len(list(run_dir.glob("guests/*PoolWorker*"))) == 1
                pool.terminate()
    """
    assert scripts.run(source, run_dir, method).stderr == ""
    found = [(guest.rpartition("Pool")[2], step) for guest, step in by_guest(run_dir, "loss")]
    assert found == [("", 7), ("Worker-1", 3), ("Worker-1", 4), ("found", 2), ("given", 7)]
    assert sum(map(len, csv_scalars(run_dir / "metrics.csv").values())) == 5
    assert (busylog.read(run_dir).status, list(run_dir.glob("guests/*"))) == ("finished", [])


def test_loader_workers_log_forked_or_spawned_and_end_quietly(run_dir):
    source = """
        import torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                log(busylog.current(), [index])
                return index
        if __name__ == "__main__":
            with Bus(run_dir, [Csv()], strict=True):
                list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn"))
                list(loader := torch.utils.data.DataLoader(Data(), num_workers=2, persistent_workers=True))
                wait_until(lambda: len(read(run_dir).scalars("loss")) == 8)
    """
    assert scripts.run(source, run_dir).stderr == ""
    assert by_guest(run_dir, "loss") == [
        *(("worker0", step) for step in (0, 0, 1, 2, 2, 3)),
        *(("worker1", step) for step in (1, 3)),
    ]
    assert sum(map(len, csv_scalars(run_dir / "metrics.csv").values())) == 8


def test_a_bus_at_the_top_of_a_script_that_spawns_names_the_guard(run_dir):
    source = """
        import multiprocessing
        bus = Bus(run_dir, [])
        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=print)).start()
            child.join()
    """
    assert 'under `if __name__ == "__main__":`' in scripts.run(source, run_dir).stderr


def test_children_of_a_bus_with_no_folder_warn_once_and_an_inherited_tracker_starts_afresh(run_dir):
    source = """
        def in_children(call):
            for _ in range(2):
                if os.fork() == 0:
                    call()
                    os._exit(0)
                os.wait()
        with Bus(None, []) as bus:
            in_children(lambda: log(bus, range(3)))
        with Bus(run_dir, []) as bus:
            (tracker := bus.tracker()).update({"mean": 100})
            bus.flush()
            in_children(lambda: (tracker.update({"mean": 2}), tracker.emit(1)))
            tracker.emit(2)
    """
    errors = scripts.run(source, run_dir).stderr
    assert (errors.count("Give the bus a run_dir"), errors.count("the parent's tracker")) == (1, 2)
    assert sorted(busylog.read(run_dir).scalars("mean")) == [(1, 2), (1, 2), (2, 100)]


def test_a_pickled_bus_logs_only_while_the_bus_that_it_came_from_is_open(run_dir):
    source = "import pickle; log(pickle.loads((run_dir / 'saved').read_bytes()), [int(sys.argv[2])])"
    with Bus(run_dir, []) as bus:
        bus.flush()
        (run_dir / "saved").write_bytes(pickle.dumps(bus))
        assert pickle.loads(pickle.dumps(bus)) is bus
        assert scripts.run(source, run_dir, 1).stderr == ""
    assert "has closed" in scripts.run(source, run_dir, 2).stderr
    with Bus(run_dir, []) as bus:
        log(bus, [3])
        bus.flush()
        assert "has closed" in scripts.run(source, run_dir, 4).stderr
    assert busylog.read(run_dir).scalars("loss") == points([1, 3])
    assert not pickle.loads(pickle.dumps(Bus(None, enabled=False))).enabled


def test_a_child_does_not_log_to_a_new_run_in_its_old_folder(run_dir):
    source = """
        import shutil
        with Bus(run_dir, []) as bus:
            bus.flush()
            reader, writer = os.pipe()
            if os.fork() == 0:
                os.read(reader, 1)
                log(bus, [1])
                os._exit(0)
        shutil.rmtree(run_dir)
        Bus(run_dir, []).close()
        os.write(writer, b".")
        os.wait()
    """
    assert "another run" in scripts.run(source, run_dir).stderr
    assert busylog.read(run_dir).scalars("loss") == []


def test_a_pools_tasks_bring_their_steps_and_may_close_the_bus_and_capture_lines(run_dir):
    source = """
        import concurrent.futures, gc, logging, multiprocessing
        def start():
            busylog.current().set_step(5)
            gc.collect()
            busylog.current().emit(Metrics({"loss": 1}))
        def task(bus):
            with bus:
                bus.emit(Metrics({"loss": 1}))
        def talk():
            busylog.current().capture_logging()
            logging.info("from a child")
            threading.Timer(0.1, log, [busylog.current(), [30]]).start()
        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            with Bus(run_dir, strict=True) as bus:
                with concurrent.futures.ProcessPoolExecutor(1, context, start) as pool:
                    for step in (10, 20):
                        bus.set_step(step)
                        pool.submit(task, bus).result()
                (child := multiprocessing.get_context("fork").Process(target=talk)).start()
                child.join()
    """
    result = scripts.run(source, run_dir)
    assert [step for step, _ in busylog.read(run_dir).scalars("loss")] == [5, 10, 20, 30]
    assert (result.stdout.count("from a child"), "busylog:" in result.stderr) == (1, False)


def test_a_child_that_is_forked_while_its_parent_closes_still_logs(run_dir):
    source = """
        bus = Bus(run_dir, [slow := Wedged()])
        log(bus, [1])
        (closing := threading.Thread(target=bus.close)).start()
        wait_until(lambda: bus._live.state == "closing")
        if os.fork() == 0:
            log(bus, [2])
            os._exit(0)
        os.wait()
        slow.released.set()
        closing.join()
    """
    scripts.run(source, run_dir)
    assert sorted(busylog.read(run_dir).scalars("loss")) == points([1, 2])


def test_a_crashed_run_that_is_being_synced_is_neither_running_nor_open_to_its_pickles(run_dir, warned):
    source = "import pickle; (bus := Bus(run_dir, [])).flush(); say(pickle.dumps(bus).hex()); os._exit(0)"
    stale = pickle.loads(bytes.fromhex(scripts.run(source, run_dir).stdout))
    (syncing := Session(run_dir, Ranks(), 1 << 20, REPLAY)).flush()
    log(stale, [1])
    run = busylog.read(run_dir)
    assert (run.status, run.scalars("loss"), "has closed" in warned()[0]) == ("crashed", [], True)
    syncing.begin_closing("crashed")
    syncing.finish_closing()
