"""What a user's shell commands do with Ray."""
