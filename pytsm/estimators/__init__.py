"""scikit-learn estimators, the one training loop and the one file format."""
