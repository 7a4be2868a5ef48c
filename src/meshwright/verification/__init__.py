"""Comparing a parallel step with one device's."""
