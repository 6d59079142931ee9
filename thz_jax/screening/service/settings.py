"""The settings of the service. This module has no heavy imports, so that `--help` can show the defaults."""

import ipaddress
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tfds_thz.errors import InputError

TOKEN_VARIABLE = "THZ_TOKEN"


@dataclass(frozen=True)
class ServiceSettings:
    """The validated arguments of `thz_jax.start_service`, whose docstring describes each field."""

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    log: str | os.PathLike[str] = "screenings.sqlite"
    views: str | Sequence[str] | int | None = None
    mirrored: str | Sequence[str] = ()
    max_mb: float = 16
    max_waiting: int = 16
    timeout_s: float = 60
    upload_timeout_s: float = 10
    clear_s: float = 8

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"host {self.host!r} is reachable from other machines, so the service requires a token. "
                f"Set {TOKEN_VARIABLE} to a secret, such as the output of: openssl rand -hex 16"
            )
        if self.token is not None and not re.fullmatch(r"[!-~]{16,}", self.token):
            raise InputError(
                f"token ({TOKEN_VARIABLE}) must have at least 16 printable ASCII characters, and no spaces"
            )
        if not 0 <= self.port < 2**16:
            raise InputError(f"port must be in [0, 65535], got {self.port}")
        for field_name in ("max_mb", "max_waiting", "timeout_s", "upload_timeout_s", "clear_s"):
            value = getattr(self, field_name)
            if not 0 < value < math.inf:
                raise InputError(f"{field_name} must be positive and finite, got {value}")


def is_loopback(host: str) -> bool:
    """Returns True for "localhost" and loopback addresses. No name is resolved, since its address can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
