import pytsm
from tests.estimator_contract import EstimatorContract


class TestContract(EstimatorContract):
    estimator = pytsm.GRUDClassifier(hidden_size=8, max_epochs=2, n_members=2)
    changes = {  # noqa: RUF012
        "hidden_size": 5,
        "summary_size": 0,
        "variant": "forward",
        "num_layers": 2,
        "bidirectional": True,
        "dropout": 0.5,
        "head_dropout": 0.7,
        "n_members": 1,
    }
