"""S3, through botocore. It is read anonymously unless the user has set up credentials."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import botocore.session
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from pointmill.addresses import Address
from pointmill.errors import NetworkError
from pointmill.formats.remote import transport
from pointmill.formats.remote.transport import PassingError, Reply

_PASSING = exceptions.HTTPClientError, exceptions.IncompleteReadError, urllib3.exceptions.HTTPError
_making = threading.Lock()


@contextmanager
def get(address: Address, span: str | None) -> Iterator[Reply]:
    bucket, key = _parts(address)
    with _explained(address):
        found = _client().get_object(Bucket=bucket, Key=key, **({"Range": span} if span else {}))
        with closing(found["Body"]) as body:
            facts = found["ResponseMetadata"]
            pieces = body.iter_chunks(transport.PIECE)
            yield Reply(facts["HTTPStatusCode"], facts["HTTPHeaders"], pieces)


def listed(address: Address) -> list[Address]:
    """The objects directly in a folder, or those that match a pattern with `*`."""
    bucket, key = _parts(address)
    pattern = key if "*" in key else f"{key.rstrip('/')}/*".lstrip("/")
    start, _, rest = pattern.partition("*")
    is_deep = "/" in rest or "**" in pattern

    def names() -> list[str]:
        with _explained(address):
            pages = _client().get_paginator("list_objects_v2")
            found = pages.paginate(Bucket=bucket, Prefix=start, Delimiter="" if is_deep else "/")
            return [own["Key"] for page in found for own in page.get("Contents", ())]

    patterns = pattern, pattern.replace("**/", "")
    return [
        Address(url := f"s3://{bucket}/{name}", url)
        for name in transport.retrying(address, names)
        if any(fnmatchcase(name, own) for own in patterns) and "/." not in f"/{name}"[len(start) :]
    ]


def _parts(address: Address) -> tuple[str, str]:
    bucket, _, key = address.name.removeprefix("s3://").partition("/")
    return bucket, key


@contextmanager
def _explained(address: Address) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        facts, code = error.response["ResponseMetadata"], error.response["Error"].get("Code")
        if (status := facts["HTTPStatusCode"]) == 416:
            raise NetworkError(f"{address}: it is empty, or has changed. Run again.") from None
        advice = f"S3 says {code}. Check the credentials, or set AWS_NO_SIGN_REQUEST=YES."
        if _client().meta.config.signature_version is UNSIGNED:
            advice = f"S3 says {code}. If it is private, set AWS_PROFILE or the keys."
        transport.check_status(address, Reply(status, facts["HTTPHeaders"], iter(()), advice))
        raise NetworkError(f"{address}: {advice}") from None
    except exceptions.ConnectionError:
        raise PassingError("S3 does not answer", is_unreachable=True) from None
    except _PASSING:
        raise PassingError("its reply was cut short") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise NetworkError(
            f"{address}: it cannot be asked for ({type(error).__name__}). Check the bucket's name, "
            "and your settings for AWS."
        ) from None


def _client() -> Any:
    with _making:
        return _client_for(frozenset(own for own in os.environ.items() if own[0][:4] == "AWS_"))


@cache
def _client_for(settings: frozenset[tuple[str, str]]) -> Any:
    transport.hide_requests_from_logs()
    session, named = botocore.session.get_session(), dict(settings)
    if named.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":  # the user has not asked
        session.get_component("credential_provider").remove("iam-role")
    is_public = named.get("AWS_NO_SIGN_REQUEST", "").lower() in ("yes", "true", "1", "on")
    config = Config(
        signature_version=UNSIGNED if is_public or not session.get_credentials() else None,
        connect_timeout=transport.CONNECT_SECONDS,
        read_timeout=transport.READ_SECONDS,
        max_pool_connections=transport.CONNECTIONS,
        retries={"total_max_attempts": 1},
        defaults_mode="legacy",  # `auto` would ask the cloud's metadata address for its region
    )
    client = session.create_client("s3", config=config)
    transport.hide_requests_from_logs()
    return client
