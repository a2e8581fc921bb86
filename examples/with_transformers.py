"""The Transformers Trainer, with a resume: `python examples/with_transformers.py [CHECKPOINT]`."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from busylog.integrations.transformers import BusCallback

config = GPT2Config(
    vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (32, 8))]
arguments = TrainingArguments(
    "runs/transformers",
    max_steps=8,
    logging_steps=1,
    save_steps=4,
    eval_strategy="steps",
    eval_steps=4,
    report_to="none",
)
trainer = Trainer(
    GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data, callbacks=[BusCallback()]
)
trainer.train(resume_from_checkpoint=(sys.argv[1:] or [None])[0])
