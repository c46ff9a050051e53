"""Mends, in each Python of a node, where Ray takes a host for one node.

Ray looks for raylets among all of the host's processes. A driver would attach to any, and die with
a neighbour's node, and the state API would refuse to choose between two clusters. And a `PACK`
group would be spread over the idle nodes of one host: see `model/packing.py`.

Python imports this as it starts, whichever Python that is. So it imports nothing of ours by name.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any, List  # noqa: UP035 (a job's Python may be old)

_HERE = os.path.dirname(os.path.abspath(__file__))
_SERVICES = "ray._private.services"
_GROUPS = "ray.util.placement_group"


def _load(spec: Any) -> ModuleType:
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _ours(package: str, name: str) -> ModuleType:
    path = os.path.join(os.path.dirname(os.path.dirname(_HERE)), package, f"{name}.py")
    return _load(importlib.util.spec_from_file_location(f"_ray_slots_{name}", path))


def _own_raylet() -> List[str]:  # noqa: UP006
    """Its cluster's address and its id, which the start hook has noted."""
    try:
        folder = os.environ[_ours("system", "envvars").NODE_DIR]
        with open(os.path.join(folder, "raylet")) as file:
            return file.read().split()
    except (KeyError, OSError):  # It has yet to start.
        return ["", ""]


def _keep_to_own_node() -> None:
    services = vars(sys.modules[_SERVICES])
    find_clusters = services.get("find_gcs_addresses")
    find_nodes = services.get("find_node_ids")
    choose_node = services.get("get_node_to_connect_for_driver")
    if not (find_clusters and choose_node):
        return  # `doctor` says that `own-raylet` does not apply.

    def own_cluster() -> Any:
        found, (address, _) = find_clusters(), _own_raylet()
        return type(found)([address]) if address in found else found

    def own_node(gcs: Any, *rest: Any, **options: Any) -> Any:
        address, node_id = _own_raylet()
        if getattr(gcs, "address", gcs) != address:
            return choose_node(gcs, *rest, **options)
        if not find_nodes:  # An older Ray chooses by the host's address alone.
            return services["get_node"](address, node_id)
        services["find_node_ids"] = lambda: {node_id}
        try:
            return choose_node(gcs, *rest, **options)
        finally:
            services["find_node_ids"] = find_nodes

    own_cluster.__dict__.update(cache_clear=getattr(find_clusters, "cache_clear", lambda: None))
    services.update(find_gcs_addresses=own_cluster, get_node_to_connect_for_driver=own_node)


def _keep_packed_groups_together() -> None:
    groups = vars(sys.modules[_GROUPS])
    create, validate = groups.get("placement_group"), groups.get("validate_placement_group")
    if not (create and validate):
        return  # `doctor` says that `packed-groups` does not apply.

    @functools.wraps(create)
    def placement_group(*arguments: Any, **options: Any) -> Any:
        signature = importlib.import_module("inspect").signature(create)
        given = signature.bind(*arguments, **options).arguments
        topology = given.get("topology_strategy") or {}
        if (given.get("strategy") or topology.get("ray.io/node-id", "PACK")) == "PACK":
            bundles, own = given["bundles"], given.get("bundle_label_selector")
            validate(bundles, bundle_label_selector=own)
            selectors = _ours("model", "packing").selectors(bundles, own or [{} for _ in bundles])
            given["bundle_label_selector"] = selectors if any(selectors) else own
        return create(**given)

    groups["placement_group"] = placement_group


def _run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    is_ours = hidden and str(hidden.origin).endswith("ray_compat/site/sitecustomize.py")
    if hidden and not is_ours:
        _load(hidden)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 9):  # noqa: UP036 (no Ray that we work with has an older one)
        _after = _ours("system", "import_hooks").after
        _after(_SERVICES, _keep_to_own_node)
        _after(_GROUPS, _keep_packed_groups_together)
    _run_the_one_that_this_hides()
