"""Learners that weigh the columns as they fit."""
