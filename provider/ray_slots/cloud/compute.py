"""The few Compute API calls that we make, with their errors put in the user's terms."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import logging
import threading
import time
import uuid
from typing import Any

from ray_slots.errors import SlotsError, TransientError
from ray_slots.model.spec import Cloud, Vm
from ray_slots.retry import _retry

logger = logging.getLogger(__name__)
_SCOPES = ["https://www.googleapis.com/auth/compute"]
_HTTP_TIMEOUT_S = 30
_OPERATION_S = 600
_POLL_S = 1.0
_RATE_LIMITS = ("rateLimitExceeded", "userRateLimitExceeded")
_SCOPE_ERRORS = ("ACCESS_TOKEN_SCOPE_INSUFFICIENT", "insufficient authentication scopes")
_EXPIRED = "a `credentials_token` expires, usually in an hour; use a `service_account`"
_building = threading.Lock()


class UnknownVm(SlotsError):
    """The API does not know the VM."""


@functools.cache
def _client(cloud: Cloud, version: str) -> tuple[Any, Any]:
    """What builds requests, and what signs them. Neither holds a connection."""
    try:
        import google.auth
        import httplib2
        from google.oauth2 import credentials, service_account
        from googleapiclient import discovery
    except ImportError:
        raise SlotsError(
            "a `gce` host needs Google's client, which is the extra `gce` of ray-slots;"
            " run: pip install google-api-python-client"
        ) from None
    signer: Any
    try:
        if cloud.credentials_type == "service_account":
            account = json.loads(cloud.credentials)
            signer = service_account.Credentials.from_service_account_info(account, scopes=_SCOPES)
        elif cloud.credentials_type:
            signer = credentials.Credentials(cloud.credentials)
        else:
            signer = google.auth.default(scopes=_SCOPES)[0]
    except (ValueError, google.auth.exceptions.GoogleAuthError) as error:
        raise SlotsError(
            f"there are no usable Google credentials ({error}); set `provider.gcp_credentials`"
        ) from None
    options = None
    if endpoint := cloud.api_endpoint.rstrip("/"):  # It replaces the whole base, path included.
        options = {"api_endpoint": endpoint.removesuffix("/compute/v1") + f"/compute/{version}/"}
    service = discovery.build(
        "compute", version, http=httplib2.Http(), client_options=options, static_discovery=True
    )
    return {"instances": service.instances(), "zoneOperations": service.zoneOperations()}, signer


class Compute:
    def __init__(self, vm: Vm, cloud: Cloud) -> None:
        self._vm = vm
        self._cloud = cloud

    @_retry
    def _call(self, resource: str, method: str, **arguments: Any) -> dict[str, Any]:
        # Only the beta API can stop a VM and keep its Local SSD.
        version = "beta" if arguments.get("discardLocalSsd") is False else "v1"
        with _building:
            resources, signer = _client(self._cloud, version)
        import httplib2
        from google.auth import exceptions
        from google_auth_httplib2 import AuthorizedHttp
        from googleapiclient.errors import HttpError

        build = getattr(resources[resource], method)
        request = build(project=self._vm.project, zone=self._vm.zone, **arguments)
        # An HTTP object for each try: none is shared between threads, or reused once broken.
        with contextlib.closing(httplib2.Http(timeout=_HTTP_TIMEOUT_S)) as connection:
            try:
                return dict(request.execute(http=AuthorizedHttp(signer, connection)))
            except HttpError as error:
                raise self._translate(error, f"compute.{resource}.{method}") from None
            except exceptions.RefreshError as error:
                is_token = self._cloud.credentials_type == "credentials_token"
                remedy = _EXPIRED if is_token else f"renew them ({error})"
                raise SlotsError(f"Google refuses the credentials; {remedy}") from None
            except (
                OSError,
                http.client.HTTPException,
                httplib2.HttpLib2Error,
                exceptions.TransportError,
            ) as error:
                raise TransientError(f"the Compute API does not answer: {error}") from None

    def _translate(self, error: Any, permission: str) -> SlotsError:
        status, body = error.resp.status, error.content.decode(errors="replace")
        text = f"{permission} on {self._vm} failed with {status}: {error.reason}"
        if status == 429 or status >= 500 or any(limit in body for limit in _RATE_LIMITS):
            return TransientError(text)
        if status == 404:
            return UnknownVm(f"{text}; check the host's `gce` block")
        if status == 403 and any(sign in body for sign in _SCOPE_ERRORS):
            return SlotsError(
                f"{text}; the access scopes of the VM that made the call forbid it, whatever its"
                " account may do. Stop that VM and give it the `cloud-platform` scope, or set"
                " `provider.gcp_credentials`"
            )
        if status == 403 and "quota" not in body.lower():
            return SlotsError(f"{text}; grant the permission {permission}")
        return SlotsError(text)

    def _change(self, method: str, **arguments: Any) -> None:
        # The id is chosen outside the retries, so that a repeat is the same request.
        arguments.update(instance=self._vm.instance, requestId=str(uuid.uuid4()))
        operation = self._call("instances", method, **arguments)
        deadline = time.monotonic() + _OPERATION_S
        # Not `zoneOperations.wait`: it can outlast the HTTP timeout, and return unfinished.
        while operation["status"] != "DONE":
            if time.monotonic() > deadline:
                raise SlotsError(f"{method} of {self._vm} has not ended in {_OPERATION_S} s")
            time.sleep(_POLL_S)
            operation = self._call("zoneOperations", "get", operation=operation["name"])
        if errors := operation.get("error", {}).get("errors"):
            causes = "; ".join(
                f"{failure.get('code')}: {failure.get('message')}" for failure in errors
            )
            raise SlotsError(f"{method} of {self._vm} failed: {causes}")

    def get(self) -> dict[str, Any]:
        return self._call("instances", "get", instance=self._vm.instance)

    def start(self) -> None:
        self._change("start")

    def stop(self, instance: dict[str, Any]) -> None:
        has_ssd = any(disk.get("type") == "SCRATCH" for disk in instance.get("disks", ()))
        choice = {"discardLocalSsd": self._cloud.discard_local_ssd} if has_ssd else {}
        try:
            self._change("stop", **choice)
        except UnknownVm as error:
            logger.warning("There is nothing to stop: %s", error.message)
        except TransientError:
            raise
        except SlotsError as error:
            if not has_ssd or self._cloud.discard_local_ssd:
                raise
            raise SlotsError(
                f"{error.message}. Keeping Local SSD data needs disk quota, and not every machine"
                " can do it; to stop without it, set `provider.gce.discard_local_ssd: true`"
            ) from None

    def set_label(self, key: str, value: str | None) -> None:
        instance = self.get()
        labels = {**instance.get("labels", {}), key: value}
        labels = {name: label for name, label in labels.items() if label is not None}
        body = {"labels": labels, "labelFingerprint": instance["labelFingerprint"]}
        self._change("setLabels", body=body)
