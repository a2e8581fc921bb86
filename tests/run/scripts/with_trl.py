import tiny
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def cats(completions, **others):
    return [float(each.count("cats")) for each in completions]


arguments = GRPOConfig(
    "output",
    report_to="wandb",
    log_completions=True,
    max_steps=3,
    logging_steps=1,
    save_strategy="no",
    per_device_train_batch_size=4,
    num_generations=2,
    max_completion_length=5,
    use_cpu=True,
    bf16=False,
)
prompts = Dataset.from_dict({"prompt": ["cats like", "dogs chase"] * 4})
GRPOTrainer(
    tiny.model(), reward_funcs=cats, args=arguments, train_dataset=prompts, processing_class=tiny.tokenizer()
).train()
