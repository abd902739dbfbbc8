"""Tasks: what a supervised model predicts, and the loss that it learns from."""

from pytsm.tasks.base import Task, TreeProblem
from pytsm.tasks.classification import Classes, Labels
from pytsm.tasks.regression import Regression

__all__ = ["Classes", "Labels", "Regression", "Task", "TreeProblem"]
