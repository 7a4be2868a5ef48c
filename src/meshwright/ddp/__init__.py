"""`DataParallel` and its parts."""
