"""`Step` and `Pipeline`, and the steps as scikit-learn estimators."""
