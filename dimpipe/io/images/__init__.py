"""Image files."""

from dimpipe.io.images.reader import read_images

__all__ = ["read_images"]
