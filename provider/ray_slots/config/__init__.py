"""Cluster file -> validated fleet -> Ray's node types. Nothing here contacts a host."""
