"""A folder for the end of a node's PYTHONPATH."""
