"""The built-in subscribers. Importing them imports no SDK."""

from busylog.subscribers.base import Subscriber
from busylog.subscribers.console import Console
from busylog.subscribers.console.text_log import TextLog
from busylog.subscribers.csv import Csv
from busylog.subscribers.jsonl import Jsonl
from busylog.subscribers.mlflow import MLflow
from busylog.subscribers.system import SystemMetrics
from busylog.subscribers.tensorboard import TensorBoard
from busylog.subscribers.tensorboard.kind import TensorBoardRecord
from busylog.subscribers.wandb import WandB
from busylog.subscribers.wandb.kind import WandBCall
from busylog.subscribers.watch import Watch
from busylog.subscribers.webhook import Webhook

__all__ = [
    "Console",
    "Csv",
    "Jsonl",
    "MLflow",
    "Subscriber",
    "SystemMetrics",
    "TensorBoard",
    "TensorBoardRecord",
    "TextLog",
    "WandB",
    "WandBCall",
    "Watch",
    "Webhook",
]
