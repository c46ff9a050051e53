"""The keys of the `provider` block. Each part is checked alone, so one mistake hides no other."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator

from ray_slots.config.reading import values
from ray_slots.model.sharing import LEAST_SHARE, MOST_SHARE
from ray_slots.model.spec import WIDTH_WORDS


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number")
    return value


def _or_word(value: Any, as_number: Callable[[Any], int]) -> int:
    return WIDTH_WORDS.get(str(value).strip().lower()) or as_number(value)


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


_Number = BeforeValidator(_not_a_boolean)
Text = Annotated[str, BeforeValidator(values.text)]
Name = Annotated[str, BeforeValidator(values.name)]
Flag = Annotated[bool, BeforeValidator(_stripped)]
Seconds = Annotated[float, _Number, Field(ge=0, le=7 * 86400)]
Count = Annotated[int, _Number, Field(ge=0, le=values.MOST_SLOTS)]
Positive = Annotated[int, _Number, Field(ge=1, le=values.MOST_SLOTS)]
Port = Annotated[int, _Number, Field(ge=1, le=65535)]
Percent = Annotated[float, _Number, Field(ge=0, le=100)]
Size = Annotated[int, BeforeValidator(values.size)]
Env = Annotated[dict[str, str], BeforeValidator(values.env)]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Inherited(Block):
    """Keys that a host takes from the provider unless it has its own."""

    check_gpus: Flag = True
    state_dir: Annotated[str, BeforeValidator(values.folder)] = ""
    ports: Annotated[tuple[int, int], BeforeValidator(values.port_range)] = (20000, 29999)
    activate: Text = ""
    env: Env = {}
    temp_dir: Annotated[str, BeforeValidator(values.folder)] = ""
    ignore_processes: Annotated[tuple[str, ...], BeforeValidator(values.items)] = ()
    idle_gpu_memory: Annotated[int | None, BeforeValidator(values.allowance)] = None
    ignore_xids: Annotated[tuple[int, ...], BeforeValidator(values.xids)] = ()
    preload_memory: Annotated[int, BeforeValidator(values.preload_memory)] = 0


class ProviderBlock(Inherited):
    type: Text = "external"
    module: Text = ""
    head: Text = ""
    hosts: dict[Any, Any]
    cache_stopped_nodes: Flag = True
    warm_slots_per_host: Count = 8
    share: Annotated[float, _Number, Field(ge=LEAST_SHARE, le=MOST_SHARE)] = 1
    speedups_off: Annotated[tuple[str, ...], BeforeValidator(values.speedups)] = ()
    reuse_cooldown_s: Seconds = 5
    terminate_grace_s: Seconds = 30
    start_timeout_s: Annotated[Seconds, Field(gt=0)] = 90
    unreachable_timeout_s: Annotated[Seconds, Field(ge=10)] = 300
    preload: Annotated[dict[Any, Any], BeforeValidator(values.by_type)] = {}
    stages: dict[Any, Any] = {}
    pipelines: dict[Any, Any] = {}
    http: Any = None
    gce: Any = None
    gcp_credentials: Any = None
    use_internal_ips: Flag = False


class HostBlock(Inherited):
    address: Annotated[Any, BeforeValidator(values.address)] = None
    node_ip: Annotated[str, BeforeValidator(values.ip)] = ""
    ssh: Any = None
    gce: Any = None
    slots: Annotated[list[Any], BeforeValidator(lambda v: [v] if isinstance(v, dict) else v)] = []


class SshBlock(Block):
    user: Annotated[str, BeforeValidator(values.login_name)] = ""
    port: Port = 0
    key: Annotated[str, BeforeValidator(values.expanded)] = ""
    jump: Annotated[str, BeforeValidator(values.jump)] = ""
    client: Annotated[str, BeforeValidator(values.ssh_client)] = "paramiko"


class SlotBlock(Block):
    gpus: Annotated[Any, BeforeValidator(values.gpus)] = ()
    count: Annotated[int, _Number, Field(ge=1, le=values.MOST_GPU_INDEX + 1)] = 1
    types: Annotated[tuple[str, ...], BeforeValidator(values.types)]
    gpus_per_slot: Annotated[Positive, WrapValidator(_or_word)] = 1
    cpus: Positive = 0
    memory: Size = 0
    object_store_memory: Size = 0
    rank: Count | None = None
    env: Env = {}


class VmBlock(Block):
    project: Annotated[Text, Field(pattern=r"^[a-z0-9][a-z0-9.:-]*$")]
    zone: Name
    instance: Name


class CloudBlock(Block):
    stop_after_idle_s: Seconds = 300
    api_endpoint: Annotated[Text, Field(pattern=r"^https?://")] = ""
    discard_local_ssd: Flag = False


class CredentialsBlock(Block):
    type: Annotated[Text, Field(pattern=r"^(service_account|credentials_token)$")]
    credentials: Text


class StageBlock(Block):
    command: Annotated[Text, Field(min_length=1)]
    sidecar: Text = ""
    sidecar_grace_s: Seconds = 60
    base_port: Port = 0
    ready_base_port: Port = 0
    workdir: Text = ""
    route: Annotated[str, BeforeValidator(values.route)] = ""
    ready_path: Annotated[str, BeforeValidator(values.url_path)] = ""
    slot_type: Text = ""
    models: Annotated[tuple[str, ...], BeforeValidator(values.models)] = ()
    gpu_share: Annotated[Any, BeforeValidator(values.gpu_share)] = (1.0, 0)
    start_timeout_s: Annotated[Seconds, Field(gt=0)] = 0
    job_id: Text = ""
    env: Env = {}
    activate: Text = ""
    served_model: Text = ""
    sleep_path: Annotated[str, BeforeValidator(values.url_path)] = ""
    wake_path: Annotated[str, BeforeValidator(values.url_path)] = ""
    scale: Any = None


class PipelineBlock(Block):
    steps: Annotated[list[str], BeforeValidator(values.items), Field(min_length=1, max_length=32)]
    route: Annotated[str, BeforeValidator(values.route)] = ""
    models: Annotated[tuple[str, ...], BeforeValidator(values.models)] = ()
    api: Annotated[Literal["", "images", "videos"], BeforeValidator(values.lower_case)] = ""


class HttpBlock(Block):
    listen: Annotated[tuple[str, int], BeforeValidator(values.listen)] = ("127.0.0.1", 8000)
    token_file: Annotated[str, BeforeValidator(values.expanded)] = ""
    auth: Annotated[str, BeforeValidator(values.http_auth)] = ""


class ScaleBlock(Block):
    min: Count = 1
    max: Positive = values.MOST_SLOTS
    up_utilisation: Percent = 80
    up_queue: Annotated[float, _Number, Field(ge=0)] = 2
    down_utilisation: Percent = 20
    cooldown_s: Seconds | None = None
    warmup_s: Seconds = 0
    target_requests: Annotated[float, _Number, Field(gt=0)] | None = None
    max_requests: Positive = 0
    turn_s: Seconds | None = None
    queue_url: Annotated[Text, Field(pattern=r"^https?://")] = ""
    queue_metric: Text = ""
    queue_command: Text = ""


B = TypeVar("B", bound=Block)
T = TypeVar("T")


def unknown_key(path: str, key: Any, value: Any, known: Iterable[str]) -> str:
    choices = sorted(known)
    if near := difflib.get_close_matches(str(key).lower(), choices, 1):
        remedy = f"did you mean `{near[0]}`?"
    elif value is None:
        remedy = "inside { }, a comma starts a new key, so write a list as [a, b] or in quotes"
    else:
        remedy = f"the keys here are {', '.join(choices)}"
    where = f"{path}.{key}" if path else key
    return f"{where}: unknown key; {remedy}"


def read(block: type[B], raw: Any, path: str, mistakes: list[str]) -> B:
    """Validate one block. A faulty key is reported, and takes its default or else None."""
    given: dict[str, Any] = {}
    if not isinstance(raw, (dict, type(None))):
        found = "one value" if block is CredentialsBlock else values.shown(raw)  # It is a secret.
        mistakes.append(f"{path}: must be `key: value` pairs, not {found}")
    for written, value in raw.items() if isinstance(raw, dict) else ():
        key = str(written).strip().lower()
        if key not in block.model_fields:
            mistakes.append(unknown_key(path, written, value, block.model_fields))
        elif key in given:
            mistakes.append(f"{path}.{written}: given twice; keep one")
        elif value is not None:
            given[key] = value
    try:
        return block.model_validate(given)
    except ValidationError as error:
        for mistake in error.errors():
            key = str(mistake["loc"][0])
            if mistake["type"] == "missing":
                cause = "missing; add it"
            elif mistake["type"] == "value_error":
                cause = mistake["msg"].removeprefix("Value error, ")
            else:
                cause = f"{values.shown(mistake['input'])} will not do; {mistake['msg'].lower()}"
            if isinstance(raw, (dict, type(None))):
                mistakes.append(f"{path}.{key}: {cause}")
            given.pop(key, None)
    required = [key for key, field in block.model_fields.items() if field.is_required()]
    partial = block.model_construct(**dict.fromkeys(required))
    partial.model_fields_set.clear()
    for key, value in given.items():
        block.__pydantic_validator__.validate_assignment(partial, key, value)
    return partial


def checked(parser: Callable[[Any], T], value: Any, path: str, mistakes: list[str]) -> T | str:
    try:
        return parser(value)
    except ValueError as error:
        mistakes.append(f"{path}: {error}")
        return ""


def choose(
    word: Any, names: Iterable[str], path: str, what: str, mistakes: list[str]
) -> str | None:
    """The name that `word` refers to, whatever its letter case."""
    word, known = str(word).strip(), list(names)
    for candidates in ([word], [name for name in known if name.lower() == word.lower()]):
        if candidates and candidates[0] in known:
            return candidates[0]
    near = difflib.get_close_matches(word, known, 1)
    remedy = f"did you mean `{near[0]}`?" if near else f"the {what}s are {', '.join(known[:20])}"
    absent = "no slot has the type" if what == "type" else f"there is no {what}"
    mistakes.append(f"{path}: {absent} `{word}`; {remedy}")
    return None
