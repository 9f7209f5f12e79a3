"""The leading eigenpairs of `x.T @ x`, by whichever solver suits the data and the budget."""
