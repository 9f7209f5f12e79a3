"""`python -m dimpipe`."""

from dimpipe.cli import main

main()
