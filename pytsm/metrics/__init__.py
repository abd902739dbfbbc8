"""Scores of predictions, clusters and search results."""

from pytsm.metrics.classification import classification_scores
from pytsm.metrics.clustering import outcome_scores, separation_scores
from pytsm.metrics.retrieval import (
    mean_average_precision,
    precision_at_k,
    recall_at_k,
    retrieval_scores,
)

__all__ = [
    "classification_scores",
    "mean_average_precision",
    "outcome_scores",
    "precision_at_k",
    "recall_at_k",
    "retrieval_scores",
    "separation_scores",
]
