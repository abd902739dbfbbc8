"""Tasks: what a supervised model predicts, and the loss that it learns from."""

from pytsm.tasks.base import Task, TreeProblem

__all__ = ["Task", "TreeProblem"]
