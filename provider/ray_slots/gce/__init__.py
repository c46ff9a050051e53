"""Existing Compute Engine VMs as hosts that are started on demand and stopped when idle."""
