"""Times benchmark cases in worker processes, and reports the results."""
