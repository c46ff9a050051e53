"""Every environment variable of ours."""

PREFIX = "RAY_SLOTS_"

# For users, on every node:
CLUSTER = "RAY_SLOTS_CLUSTER"
HOST = "RAY_SLOTS_HOST"
SLOT = "RAY_SLOTS_SLOT"
TYPE = "RAY_SLOTS_TYPE"
RANK = "RAY_SLOTS_RANK"
NODE_ID = "RAY_SLOTS_NODE_ID"
NODE_IP = "RAY_SLOTS_NODE_IP"
# and for a stage's service:
STAGE = "RAY_SLOTS_STAGE"
INSTANCE = "RAY_SLOTS_INSTANCE"
PORT = "RAY_SLOTS_PORT"
READY_PORT = "RAY_SLOTS_READY_PORT"
GPU_SHARE = "RAY_SLOTS_GPU_SHARE"
ROUTE = "RAY_SLOTS_ROUTE"
# and for a job:
JOB = "RAY_SLOTS_JOB"

# For the `ray-slots` command:
FILE = "RAY_SLOTS_FILE"  # The cluster file, where none is named.
UNUSED_S = "RAY_SLOTS_UNUSED_S"  # For a user's own cluster, as `run` starts it.

# Marks, by which processes are found. A later release ends a node by the first three.
SCOPE = "RAY_SLOTS_SCOPE"  # On everything that a node starts.
STARTED_BY_RAY = "RAY_SLOTS_RAY"  # On what `ray stop` ends.
FORKED = "_RAY_SLOTS_FORKED"  # A node's scope, on a preload's fork and on that one's adopter.
OWNED_PROCESS = "RAY_SLOTS_PROCESS"  # On a service, a sidecar or a job's command.
ENGINE_CALL = "_RAY_SLOTS_ENGINE_CALL"  # On one call of Docker or Podman.

# For a host program:
BOOT_SOURCE = "RAY_SLOTS_BOOT"  # The text of `host/boot.py`.
LAUNCHERS_BIN = "RAY_SLOTS_DIRECT"  # Without SSH: the folder of the Python that ran `ray up`.

# For a node's processes:
NODE_DIR = "RAY_SLOTS_NODE_DIR"  # Its own folder.
PLAN = "RAY_SLOTS_PLAN"  # On the head: the plan's path.
SPEEDUPS = "_RAY_SLOTS_SPEEDUPS"  # The names of those that are on, with commas between.
NODES_GPUS = "_RAY_SLOTS_GPUS"  # The CUDA_VISIBLE_DEVICES that it began with.
PLACEHOLDER = "_RAY_SLOTS_PLACEHOLDER"  # In the `env_vars` of such an actor.
SUPERVISOR_SOCKET = "_RAY_SLOTS_SUPERVISOR"  # In a container: its path.
IMAGES_PATH = "_RAY_SLOTS_IMAGE_PATH"  # In a container: the PATH that its image sets.

# From the `ray` shim to `ray start`:
USERS_START_HOOK = "RAY_SLOTS_USER_HOOK"
TEMP_FOLDER = "_RAY_SLOTS_TEMP_FOLDER"
MEMORY_THRESHOLD = "_RAY_SLOTS_MEMORY_THRESHOLD"

# From `ray start` to its runtime_env agent: how the paths of the host's environments begin.
SHARED_ENVIRONMENTS = "_RAY_SLOTS_ENVIRONMENTS"
WORKING_DIRS = "_RAY_SLOTS_WORKING_DIRS"  # And the folder of its `working_dir`s.

# For the head of a user's own cluster: after how many seconds without work it ends.
ENDS_UNUSED_S = "_RAY_SLOTS_UNUSED_S"

# For `ray up`:
ON_TRIAL = "_RAY_SLOTS_ON_TRIAL"  # This cluster is the one on which the speed-ups are being tried.

# For a preload:
NO_MODULES = "_RAY_SLOTS_NO_MODULES"  # In the `env_vars` of a worker that needs only Ray's.
PADDING = "_RAY_SLOTS_ROOM"  # Room in /proc/PID/environ, for the marks of each fork.


def of_route(route: str) -> dict[str, str]:
    """By which a web app learns the path that it is served under."""
    prefix = route.rstrip("/")
    return dict.fromkeys((ROUTE, "UVICORN_ROOT_PATH", "GRADIO_ROOT_PATH"), prefix) if prefix else {}
