"""A start hook for the heads of tests. The Makefile puts it in its environments.

Even without a dashboard, Ray starts a server for Ray Client and one for usage statistics, and no
flag stops either. Together they are a quarter of what a head costs.
"""

from ray._private.node import Node


def main(parameters, head):
    parameters.ray_client_server_port = None
    Node.start_api_server = lambda node, **_: None
