"""Explaining a plan, as text and as a page."""
