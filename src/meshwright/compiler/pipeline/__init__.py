"""Passes that deal nodes to stages and lay them out in a schedule's order."""
