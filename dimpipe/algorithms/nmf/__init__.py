"""Non-negative matrix factorization: x is near W @ H, and only the small factor H is stored."""
