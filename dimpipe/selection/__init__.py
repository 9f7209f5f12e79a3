"""Feature selection: searches, the criteria that they ask for scores, and three steps."""
