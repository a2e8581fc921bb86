"""The SDK's rarer parts: charts, layered pictures, growing tables, artifacts of objects, and the summary."""

import io
import json
from pathlib import Path

import numpy as np
import torch
import wandb
from PIL import Image

run = wandb.init(project="boxes", config={"clear": 1, "values": [2], "model": "small"}, save_code=True)
assert (run.config.clear, wandb.config.values) == (1, [2])
for name, options in [
    ("val/*", {"summary": "min"}),
    ("val/acc", {"summary": "max"}),
    ("both", {"summary": "min"}),
    ("both", {"summary": "max"}),
    ("AP[50]", {"summary": "max"}),
    ("unwanted", {"summary": "none"}),
]:
    run.define_metric(name, **options)
model = torch.nn.Sequential(torch.nn.Linear(2, 1))
picture = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
mode = {"log_mode": "INCREMENTAL"} if hasattr(wandb.Table(), "log_mode") else {}
growing = wandb.Table(["step", "text"], **mode)
for step, value in enumerate((2, 1, 3, 2.5)):
    growing.add_data(step, f"sample {step}")
    run.log(
        dict.fromkeys(["val/loss", "val/acc", "both", "AP[50]", "AP5", "unwanted"], value)
        | ({"samples": growing} if mode else {})
    )

box = {"position": {"minX": 0, "maxX": 0.5, "minY": 0, "maxY": 0.5}, "class_id": 1}
labels = {"class_labels": {1: "cat"}}
layers = {
    "boxes": {"guess": {"box_data": [box]} | labels},
    "masks": {"truth": {"mask_data": np.eye(4)} | labels},
}
points = wandb.Table(["x", "y"], [[1, 2], [2, 4]])
run.log(
    {
        "found": wandb.Image(picture, caption="a cat", **layers),
        "again": wandb.Image(wandb.Image(picture)),
        "line": wandb.plot.line(points, "x", "y", title="A line"),
        "confusion": wandb.plot.confusion_matrix(y_true=[0, 1], preds=[0, 0], class_names=["a", "b"]),
        "cloud": wandb.Object3D(np.eye(3)),
        "pages": wandb.Table(["page", "picture"], [[wandb.Html("<p>"), wandb.Image(picture)]]),
        "nested": {"page": wandb.Html(io.StringIO("<b>"))},
        "": 1,
    }
)
assert (wandb.Image(picture).image.size, points.get_column("y")) == ((4, 4), [2, 4])

artifact = wandb.Artifact("results", "evaluation", metadata={"n": 2})
artifact.add(wandb.Table(["picture"], [[wandb.Image(picture)]]), "table")
artifact.add_reference(f"file://{__import__('wandb').__file__}", "sdk.py")
with artifact.new_file("notes.txt") as file:
    file.write("fine")
run.log_artifact(artifact, aliases=["best"])
Path("weights.pt").write_text("weights")
run.log_model("weights.pt", name="weights")
Path("code").mkdir()
Path("code/model.py").write_text("pass")
run.log_code("code", name="source")

run.summary["cover"] = wandb.Image(picture)
run.summary["tensor"], run.summary["gone"] = torch.tensor(1.5), 1
del run.summary["gone"]
numbers = {
    name: each
    for name, each in dict(run.summary).items()
    if name[:3] in ("val", "bot", "AP[", "AP5", "unw", "ten", "gon", "_st")
}
run.notes = json.dumps(numbers, default=dict, sort_keys=True).replace(".0", "")
run.finish()
