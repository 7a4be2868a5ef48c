"""The static step: when to capture and compile, and running what was compiled."""
