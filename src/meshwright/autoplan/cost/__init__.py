"""Predicting the time and the memory of a step from its compiled program."""
