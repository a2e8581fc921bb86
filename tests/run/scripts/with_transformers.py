import os
import sys

import tiny
import torch
from transformers import Trainer, TrainingArguments

os.environ.update(TENSORBOARD_LOGGING_DIR="board", WANDB_LOG_MODEL="end")
model = tiny.model()
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 8, (32, 6))]
arguments = TrainingArguments(
    "output",
    run_name="tiny",
    report_to=["wandb", "tensorboard"],
    max_steps=12,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=6,
    save_steps=6,
    per_device_train_batch_size=4,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])
trainer.train(resume_from_checkpoint=sys.argv[1] if sys.argv[1:] else None)
trainer.evaluate()
