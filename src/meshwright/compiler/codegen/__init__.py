"""Passes on one rank's program, and the Python that runs it."""
