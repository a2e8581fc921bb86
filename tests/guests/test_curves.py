"""No process's points vanish because another used the same name."""

import pytest
from support.backends import LOADERS, board_scalars, csv_scalars, wandb_run
from support.scripts import log, points

from busylog import Bus, Metrics
from busylog.subscribers import Csv, MLflow, TensorBoard, WandB


def assert_in_files(run_dir, expected):
    for loader in LOADERS:
        assert board_scalars(run_dir, loader) == csv_scalars(run_dir / "metrics.csv") == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # MLflow's own use of SQLAlchemy.
@pytest.mark.slow
def test_two_guests_that_log_one_name_have_a_curve_each_in_every_backend(run_dir, warned):
    from mlflow import MlflowClient

    with Bus(run_dir, [TensorBoard(), Csv(), WandB(), MLflow()], strict=True) as bus:
        with Bus.attach(run_dir) as one, Bus.attach(run_dir) as other:
            log(one, range(10)), one.flush()
            log(other, range(3))
        bus.flush(None)
    expected = {"loss": points(range(10)), "loss/guest-2": points(range(3))}
    assert_in_files(run_dir, expected)
    client = MlflowClient(f"sqlite:///{run_dir}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("busylog").experiment_id])
    for name, curve in expected.items():
        history = client.get_metric_history(run.info.run_id, name)
        assert wandb_run(run_dir).scalars(name) == [(each.step, each.value) for each in history] == curve
    assert warned() == []


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_later_guest_continues_a_curve_but_never_the_owners(run_dir, is_rebuilt):
    with Bus(run_dir, [TensorBoard(), Csv()], strict=True) as bus:
        log(bus, [0])
        for name, step in (("first", 10), ("second", 20), ("first", 30)):
            with Bus.attach(run_dir, name=name) as guest:
                guest.emit(Metrics({"score": 1, "loss": 1}, step))
            bus.flush()
        if is_rebuilt:
            bus.rewind(100)
    assert_in_files(
        run_dir,
        {
            "loss": points([0]),
            "loss/first": [(10, 1), (30, 1)],
            "loss/second": [(20, 1)],
            "score": [(10, 1), (20, 1)],
            "score/first": [(30, 1)],
        },
    )
