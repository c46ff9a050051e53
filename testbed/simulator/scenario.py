"""What the scenarios in `tests/policy` have in common."""


def submit(cluster, gpus, seconds, count=1, node_type=None, **more):
    return [cluster.gcs.submit(node_type, seconds, gpus, **more) for _ in range(count)]


def waited(work):
    return work.began_at - work.submitted_at
