"""`python -m nki_samples`."""

from .cli import main

main()
