"""What runs on a host. It needs only Python 3.9's standard library and what the link sends."""
