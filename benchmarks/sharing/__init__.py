"""Too few GPUs: slots that join and split, and clusters that share a host, beside Slurm."""
