"""Passes on the one-device graph, which know no layouts."""
