"""From a graph to each rank's program. `driver.py` lists the passes; each has a file."""
