"""Describes an offline W&B run, so that two can be compared."""

import json

import numpy as np
import PIL.Image

from support.backends import records, wandb_run


def as_seen(value, files):
    """Media goes by its contents, and not by its file's name or checksum."""
    kind = value.get("_type") if isinstance(value, dict) else None
    if kind == "histogram":
        return np.round(value["values"], 3).tolist(), np.round(value["bins"], 3).tolist()
    if kind in ("image-file", "images/separated"):
        paths = value.get("filenames") or [value["path"]]
        pixels = [np.asarray(PIL.Image.open(files / path)).tolist() for path in paths]
        layers = {name: flat(value[name], files) for name in ("masks", "boxes") if name in value}
        return kind, pixels, value.get("captions") or value.get("caption"), layers
    if kind == "videos":
        return [as_seen(each, files) for each in value["videos"]]
    if kind == "incremental-table-file":
        return (
            value["increment_num"],
            len(value["previous_increments_paths"]),
            (files / value["path"]).read_text(),
        )
    return (kind, (files / value["path"]).read_bytes(), value.get("caption")) if kind else value


def flat(values, files):
    """W&B shows nested keys joined by a dot. Its own times differ from run to run."""
    found = {}
    for key, value in values.items():
        if key in ("_timestamp", "_runtime", "_wandb"):
            continue
        if isinstance(value, dict) and "_type" not in value:
            found |= {f"{key}.{inner}": each for inner, each in flat(value, files).items()}
        else:
            found[key] = as_seen(value, files)
    return found


def described(folder):
    run, found = wandb_run(folder), records(folder)
    artifacts = [each.artifact for each in found if each.HasField("artifact")]
    return {
        "history": [flat(row, run.files) for row in run.rows],
        "config": run.config,
        "summary": flat(run.summary, run.files),
        "exit code": run.exit_code,
        "run": [
            getattr(run.info, name) for name in ("project", "display_name", "run_group", "job_type", "notes")
        ],
        "charts": sorted(
            (list(item.nested_key), json.loads(item.value_json))
            for each in found
            for item in each.config.update
            if "visualize" in item.nested_key
        ),
        "code": sorted(path.name for path in run.files.glob("code/*")),
        "tags": list(run.info.tags),
        "definitions": [str(each.metric).partition("_info")[0] for each in found if each.HasField("metric")],
        "alerts": [
            (each.alert.title, each.alert.text, each.alert.level) for each in found if each.HasField("alert")
        ],
        "artifacts": [
            (
                each.name,
                each.type,
                each.description,
                json.loads(each.metadata or "{}"),
                each.digest,
                {*each.aliases},
            )
            for each in artifacts
            if each.type not in ("run_table", "wandb-run-incremental-table")
        ],
        "pictures in tables": [
            sorted(
                np.asarray(PIL.Image.open(file.local_path)).tolist()
                for file in each.manifest.contents
                if file.path.endswith(".png")
            )
            for each in artifacts
        ],
        "files": {
            name: (run.files / name).read_text()
            for name in ("output/summary.csv", "args.txt")
            if (run.files / name).exists()
        },
    }
