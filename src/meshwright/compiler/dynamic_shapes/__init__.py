"""One program for many shapes."""
