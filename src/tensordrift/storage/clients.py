"""A bucket's client. botocore finds the credentials and the profile, and obstore makes the requests."""

import os
import threading
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensordrift.errors import InputError

if TYPE_CHECKING:
    from obstore.store import S3Store

_ATTEMPTS = 8
_CLIENTS: dict[object, "S3Store"] = {}
_MAKING = threading.Lock()
_VARIABLES = [
    f"AWS_{name}"
    for name in ("PROFILE", "ACCESS_KEY_ID", "REGION", "ENDPOINT_URL", "ENDPOINT_URL_S3", "SKIP_SIGNATURE")
]


def client(bucket: str) -> "S3Store":
    """Return the client for the account and the endpoint that the environment names now."""
    if (key := (bucket, *map(os.environ.get, _VARIABLES))) not in _CLIENTS:
        with _MAKING:
            _CLIENTS[key] = _CLIENTS.get(key) or _client(bucket)
    return _CLIENTS[key]


def _client(bucket: str) -> "S3Store":
    try:
        import botocore.session
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.store import S3Store
    except ImportError as error:
        raise InputError(
            f"s3://{bucket} needs the extra s3. In tensordrift's folder, run: pip install '.[s3]'"
        ) from error
    given, session = os.environ, botocore.session.Session()
    try:
        profile, setting = session.get_scoped_config(), session.get_config_variable
        options: dict[str, Any] = {"region": given.get("AWS_REGION") or setting("region") or "us-east-1"}
        if endpoint := given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url"):
            if not endpoint.startswith(("http://", "https://")):
                raise ValueError(f"the endpoint {endpoint} must begin with http:// or https://")
            options["endpoint"] = endpoint
        if given.get("AWS_SKIP_SIGNATURE", "").lower() not in ("true", "1"):
            if (credentials := session.get_credentials()) is None:
                raise InputError(
                    f"There are no credentials for s3://{bucket}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY; or AWS_SKIP_SIGNATURE=true if the bucket is public."
                )
            credentials.get_frozen_credentials()  # a login that has expired is reported here, and not by each request
            options["credential_provider"] = partial(_keys, credentials)
        http: Any = {"allow_http": True, "read_timeout": "30s", "timeout": "1h"}
        if bundle := setting("ca_bundle"):
            http["root_certificate"] = Path(bundle).read_bytes()
        return S3Store(
            bucket,
            client_options=http,
            retry_config={
                "max_retries": max((setting("max_attempts") or _ATTEMPTS) - 1, 0),
                "backoff": {"max_backoff": timedelta(seconds=5)},
            },
            **options,
        )
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise InputError(f"Cannot use s3://{bucket}: {error}. Check the AWS_* variables and ~/.aws/config.") from error


def _keys(credentials: Any) -> dict[str, Any]:
    """Return the keys of the moment. botocore renews them at least ten minutes before they expire."""
    keys, until = credentials.get_frozen_credentials(), datetime.now(UTC) + timedelta(minutes=10)
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": until,
    }
