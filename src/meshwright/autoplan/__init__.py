"""Choosing a mesh and a plan."""
