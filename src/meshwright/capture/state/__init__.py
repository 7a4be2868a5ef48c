"""The Python state that a step reads and writes. What cannot be shown unchanged has changed."""
