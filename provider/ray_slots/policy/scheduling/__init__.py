"""Which nodes start for waiting work and which give way, in this cluster and between clusters."""
