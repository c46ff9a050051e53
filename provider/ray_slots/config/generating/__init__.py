"""What is worked out from a fleet: cluster files, the autoscaler's file, and recipes."""
