"""Programs that tests run in subprocesses, through `tests.testing.processes`."""
