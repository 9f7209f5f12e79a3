"""Scores under scikit-learn's names, and their baselines."""
