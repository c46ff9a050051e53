"""Long-lived stage services on slots. Ray's autoscaler remains all that starts and stops nodes."""
