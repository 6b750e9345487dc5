"""Sinks for `attach(log=...)`. A folder's path and a callable `(step, dict)` are sinks too."""

from ._console import Console
from ._folder import Folder
from ._jsonl import Jsonl
from ._mlflow import MLflow
from ._tensorboard import TensorBoard
from ._wandb import Wandb

__all__ = ["Console", "Folder", "Jsonl", "MLflow", "TensorBoard", "Wandb"]
