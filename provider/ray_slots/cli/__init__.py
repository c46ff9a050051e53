"""The `ray-slots` command."""
