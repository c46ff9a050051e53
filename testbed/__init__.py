"""Real servers and stand-ins for the tests and the benchmarks. None of it is in the package."""
