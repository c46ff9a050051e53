"""From a cluster file to a validated fleet and Ray's node types."""
