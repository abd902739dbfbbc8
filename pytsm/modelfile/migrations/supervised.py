"""Migrations of classifiers and regressors."""

from pytsm.modelfile.codec import Record
from pytsm.modelfile.migrations.edits import Fields, Migrations, add_options, move_weights


def classifier_to_2(model: Fields) -> None:
    """Gathers the classes or the labels' names into a task."""
    fitted = model["fitted"]
    classes = fitted.pop("classes_")
    if fitted.pop("multilabel_"):
        fitted["task_"] = Record("Labels", {"names": fitted.pop("label_names_")})
    else:
        fitted["task_"] = Record("Classes", {"names": ("0",), "classes": classes, "positive": None})
    add_options(model, class_weight=None, allow_label_input=False, warm_start=False)


def _ensemble_to_2(model: Fields) -> None:
    classifier_to_2(model)
    model["fitted"].update(summaries_=None, blend_=None, merged_steps_=1, stepwise_=False)
    model["fitted"].setdefault("vocabulary_", None)


def _grud_to_2(model: Fields) -> None:
    _ensemble_to_2(model)
    fitted = model["fitted"]
    if fitted["options_"]["summary_size"]:
        variables = len(fitted["scaling_"].fields["variables"])
        fitted["summaries_"] = Record("SevenSummaries", {"variables": variables})
    move_weights(model, r"\.encoder\.summary\.1\.", ".summary.dense.")


MIGRATIONS: Migrations = {
    (2, "GRUDClassifier"): _grud_to_2,
    (2, "HiTANetClassifier"): _ensemble_to_2,
}
