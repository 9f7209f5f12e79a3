"""Locally linear embedding, and local tangent space alignment."""
