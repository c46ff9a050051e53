"""Rules without I/O. Hosts import these modules too, so they use only the standard library."""
