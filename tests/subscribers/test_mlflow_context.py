"""MLflow beside the script's own calls and variables."""

import json

import pytest
from support import scripts

# Importing mlflow in a child for each case would take a minute, so all but one run on a thread.
CASES = """
    import json, shutil
    assert MLflow().declare_output() and "mlflow" not in sys.modules
    import mlflow
    from busylog.delivery import retry
    retry.PATIENCE_SECONDS = 0
    found = {}

    def attempt(name, logger=None, *, apart=False, **variables):
        variables = {f"MLFLOW_{key}": value for key, value in variables.items()}
        os.environ.update(variables)
        logger = logger or MLflow()
        logger.process = apart
        bus = Bus(run_dir / name, [logger])
        bus.emit(Metrics({name: 1.0}, 0))
        bus.emit(Text("note", name))
        if problems := bus.close(None).problems:
            found[name] = problems[0]
        for key in variables:
            del os.environ[key]

    attempt("default")
    store = run_dir / "default" / "mlflow.db"
    found["note"] = [path.read_text() for path in store.parent.glob("mlflow/*/artifacts/note/*")]
    shutil.copy(store, "x.db")
    uri = f"sqlite:///{Path('x.db').absolute()}"
    client, early, relative = mlflow.MlflowClient(uri), MLflow(), MLflow(tracking_uri="sqlite:///x.db")
    os.chdir(run_dir)
    attempt("relative", relative)
    os.chdir(run_dir.parent)

    os.environ["MLFLOW_TRACKING_URI"] = uri
    attempt("named", EXPERIMENT_NAME="by name")
    attempt("explicit", MLflow(experiment="busylog"), EXPERIMENT_NAME="by name")
    attempt("numbered", EXPERIMENT_ID=(by_id := client.create_experiment("by id")))
    attempt("resumed", RUN_ID=client.create_run(by_id, run_name="made before").info.run_id)
    attempt("no_run", RUN_ID="0" * 32)
    attempt("no_experiment", EXPERIMENT_ID="99")
    client.delete_experiment(client.create_experiment("gone"))
    attempt("deleted", EXPERIMENT_NAME="gone")
    del os.environ["MLFLOW_TRACKING_URI"]

    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment("set")
    attempt("chosen")
    with mlflow.start_run(run_name="theirs") as active:
        attempt("joined", early, apart=True)
        attempt("agreeing", MLflow(experiment="set"))
        attempt("aside", MLflow(experiment="by name"))
        found["while active"] = client.get_run(active.info.run_id).info.status

    for experiment in client.search_experiments():
        for run in client.search_runs([experiment.experiment_id]):
            for name in run.data.metrics:
                found[name] = [experiment.name, run.info.run_name, run.info.status]
    say(json.dumps(found))
"""


@pytest.mark.slow
def test_arguments_win_then_the_scripts_calls_then_variables(tmp_path):
    run_dir = tmp_path / "运行 a?b#c%41"
    found = json.loads(scripts.run(CASES, run_dir).stdout.splitlines()[-1])
    assert f"no run with the id '{'0' * 32}', from MLFLOW_RUN_ID" in found.pop("no_run")
    assert "no experiment with the id '99', from MLFLOW_EXPERIMENT_ID" in found.pop("no_experiment")
    assert "the experiment 'gone' has been deleted" in found.pop("deleted")
    assert found == {
        "default": ["busylog", "default", "FINISHED"],
        "note": ["default"],
        "relative": ["busylog", "relative", "FINISHED"],
        "named": ["by name", "named", "FINISHED"],
        "explicit": ["busylog", "explicit", "FINISHED"],
        "numbered": ["by id", "numbered", "FINISHED"],
        "resumed": ["by id", "made before", "FINISHED"],
        "chosen": ["set", "chosen", "FINISHED"],
        "joined": ["set", "theirs", "FINISHED"],
        "agreeing": ["set", "theirs", "FINISHED"],
        "aside": ["by name", "aside", "FINISHED"],
        "while active": "RUNNING",
    }
    assert {path.name for path in tmp_path.iterdir()} == {run_dir.name, "script.py", "x.db", "mlruns"}
