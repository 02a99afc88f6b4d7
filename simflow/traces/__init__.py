"""The front end for profiler traces: reads them, matches their ranks, and builds their graph."""
