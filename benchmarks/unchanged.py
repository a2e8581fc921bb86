"""A Transformers `Trainer` that logs every step to W&B and TensorBoard, with and without `busylog run`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from loggers import tensorboard_scalars, wandb_rows
from method import Estimate, Table, in_rounds

SCRIPT = """
import json, sys, time, torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_callback import CallbackHandler, PrinterCallback

steps, spent, ends, on_log = int(sys.argv[1]), [], [], CallbackHandler.on_log

def timed(*arguments, **options):
    start = time.perf_counter()
    control = on_log(*arguments, **options)
    ends.append(time.perf_counter())
    spent.append(ends[-1] - start)
    return control

CallbackHandler.on_log = timed
torch.set_num_threads(1)
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (512, 16))]
arguments = TrainingArguments(
    "output", report_to=sys.argv[2:] or "none", max_steps=steps, logging_steps=1, save_strategy="no",
    disable_tqdm=True, use_cpu=True,
)
trainer = Trainer(LlamaForCausalLM(LlamaConfig(**sizes)), arguments, train_dataset=data)
trainer.remove_callback(PrinterCallback)
trainer.train()
first, last = steps // 4, steps - 1
print(json.dumps([sum(spent[first:last]) / (last - first), (ends[last] - ends[first]) / (last - first)]))
"""
_OF_OTHER_RUNS = ("WANDB_SERVICE", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
"""Earlier benchmarks in this process may have set these."""
BACKENDS = ["wandb", "tensorboard"]
WAYS = {"no logger": ([], []), "python": ([], BACKENDS), "busylog run": (["-m", "busylog", "run"], BACKENDS)}


def trainer(scale: float) -> Table:
    steps = max(int(2000 * scale), 8)

    def measure(way: str) -> tuple[float, float, float]:
        launcher, backends = WAYS[way]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(SCRIPT)
            command, start = [sys.executable, *launcher, "train.py", str(steps), *backends], perf_counter()
            variables = {name: each for name, each in os.environ.items() if name not in _OF_OTHER_RUNS}
            variables["TENSORBOARD_LOGGING_DIR"] = "board"
            printed = subprocess.check_output(command, cwd=folder, env=variables, stderr=subprocess.DEVNULL)
            whole = perf_counter() - start
            run = next(Path(folder).glob("runs/*"), Path(folder))
            if backends and (
                wandb_rows(run) < steps or tensorboard_scalars(Path(folder, "board")) < 4 * steps
            ):
                raise RuntimeError("rows are missing")
        logging, step = json.loads(printed.splitlines()[-1])
        return logging * 1e6, step * 1e3, whole

    results = in_rounds(list(WAYS), max(int(5 * scale), 1), measure)
    table = Table("The Trainer, logging at every step", ["", *WAYS, "busylog run ÷ python"])
    for at, title in enumerate(("In the loggers, µs a step", "A whole step, ms", "The whole command, s")):
        columns = {way: [each[at] for each in results[way]] for way in WAYS}
        ratio = Estimate.of(
            [ours / theirs for ours, theirs in zip(columns["busylog run"], columns["python"], strict=True)]
        )
        table.rows.append(
            [title, *(f"{Estimate.of(each).median:.3g}" for each in columns.values()), ratio.text(".2f")]
        )
    return table
