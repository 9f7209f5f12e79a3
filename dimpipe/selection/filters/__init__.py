"""Criteria that need no learner."""
