"""botocore's client for a bucket: it finds credentials, signs, and makes every request but those for content."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from nra_reader.errors import StorageError, UsageError
from nra_reader.extras import require
from nra_reader.storage.addresses import S3Address, public_address
from nra_reader.storage.http import settings
from nra_reader.storage.retry import RetryableError, raise_if_retryable
from nra_reader.storage.s3.errors import REQUESTER_PAYS_VARIABLE, Refusal, S3Error

# How long a signed URL is good for. Its credentials may expire sooner.
SIGNED_SECONDS = 3600
CERTIFICATE_VARIABLE = "AWS_CA_BUNDLE"
_CONNECTIONS = 64
_AMAZON_ENDPOINT = re.compile(r"https://s3([.-][a-z0-9-]+){0,2}\.amazonaws\.com")


class SignedUrl(NamedTuple):
    """A presigned URL, whether it was made without credentials, and when, on the monotonic clock."""

    url: str
    anonymous: bool
    made_at: float


class _Connection(NamedTuple):
    """A botocore client, whether it has no credentials, and when it was made, on the monotonic clock."""

    client: Any
    anonymous: bool
    made_at: float


# The clients, by `_connection_key`. A forked child starts with none, since clients hold sockets and locks.
_connections: dict[object, _Connection] = {}
# The region that a store has named for a bucket, by endpoint and bucket.
_regions: dict[tuple[str | None, str], str] = {}
_lock = threading.Lock()
_in_our_call = ContextVar("in_our_call", default=False)


def sign(address: S3Address) -> SignedUrl:
    """Return a presigned URL for a GET of any range of an object. This may block while credentials are fetched."""
    with _explained(address):
        connection = _connection(address)
        parameters = {"Bucket": address.bucket, "Key": address.key}
        url = connection.client.generate_presigned_url("get_object", parameters, SIGNED_SECONDS)
    return SignedUrl(url, connection.anonymous, time.monotonic())


def renew(address: S3Address, refusal: Refusal, made_at: float) -> bool:
    """Prepare to sign a refused request anew, and return whether that could make it succeed.

    The region that the refusal names is remembered. The client is dropped, so that credentials are read again, unless
    it is newer than `made_at`, when the request was signed. A refusal that needs only a wait raises RetryableError.
    """
    refusal.raise_if_passing()
    if not refusal.may_be_stale:
        return False
    with _lock:
        if refusal.region:
            _regions[_endpoint(), address.bucket] = refusal.region
        # botocore reads a credentials file once for each client, and a login may have changed the file since.
        connection_key = _connection_key(address)
        connection = _connections.get(connection_key)
        if connection and connection.made_at <= made_at:
            del _connections[connection_key]
    return True


def call(address: S3Address, operation: str, **parameters: Any) -> Any:
    """Call an operation of botocore's client on the address's bucket, and return the reply, with any Body read.

    A refusal that new credentials or another region could cure is tried once more. A temporary failure raises
    RetryableError, and a final refusal raises S3Error.
    """
    require("botocore", str(address))
    from botocore.exceptions import ClientError

    renewed = False
    while True:
        with _explained(address):
            connection = _connection(address)
            started = time.monotonic()
            try:
                reply = getattr(connection.client, operation)(Bucket=address.bucket, **parameters)
                if "Body" in reply:
                    reply["Body"] = reply["Body"].read()
                return reply
            except ClientError as error:
                metadata = error.response.get("ResponseMetadata", {})
                error_fields = error.response.get("Error", {})
        headers = {name.title(): value for name, value in metadata.get("HTTPHeaders", {}).items()}
        code, region, message = (error_fields.get(name) or "" for name in ("Code", "Region", "Message"))
        refusal = Refusal.of(metadata.get("HTTPStatusCode", 0), headers, code, region, message)
        if refusal.code != "NotImplemented":
            raise_if_retryable(refusal.status, headers)
        refusal.raise_if_passing()
        if renewed or not renew(address, refusal, started):
            raise S3Error.of(address, operation, refusal, anonymous=connection.anonymous)
        renewed = True


def _endpoint() -> str | None:
    """Return the URL of the store that the environment names, or None for botocore's default."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _connection_key(address: S3Address) -> tuple[str | None, frozenset[tuple[str, str]]]:
    """Return what a client for this bucket is cached by: the bucket's region, and every AWS_* variable."""
    # Unlike the AWS command, botocore reads only AWS_DEFAULT_REGION, so AWS_REGION is read here.
    region = _regions.get((_endpoint(), address.bucket)) or os.environ.get("AWS_REGION") or None
    return region, frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))


def _connection(address: S3Address) -> _Connection:
    """Return the client for this bucket and the present environment, which is made on first use."""
    with _lock:
        connection_key = _connection_key(address)
        if connection_key not in _connections:
            region, _ = connection_key
            _connections[connection_key] = _connect(address, region)
        return _connections[connection_key]


def _connect(address: S3Address, region: str | None) -> _Connection:
    """Make a botocore client for a region. It signs nothing if there are no credentials, or AWS_NO_SIGN_REQUEST is set.

    botocore's own retries are turned off, since the callers retry by our rules.
    """
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    session = Session()
    started = time.monotonic()
    unsigned = os.environ.get("AWS_NO_SIGN_REQUEST", "").strip().lower() in ("1", "true", "yes", "on")
    anonymous = unsigned or session.get_credentials() is None
    signature_version = UNSIGNED if anonymous else "s3v4"
    config = Config(
        signature_version=signature_version,
        retries={"total_max_attempts": 1},
        connect_timeout=settings.timeout(),
        # Joining or copying the parts of a large object is silent for a while.
        read_timeout=8 * settings.timeout(),
        max_pool_connections=_CONNECTIONS,
        # Not every store knows the newer checksums. Uploads carry an MD5, which all of them check.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    certificates = os.environ.get(CERTIFICATE_VARIABLE) or os.environ.get("SSL_CERT_FILE") or None
    try:
        client = session.create_client("s3", region, verify=certificates, config=config)
        if _presigns_for_the_global_host(client):
            config = config.merge(Config(s3={"addressing_style": "virtual"}))
            client = session.create_client("s3", region, verify=certificates, config=config)
    except ValueError:
        raise UsageError(
            f"{address}: the endpoint {public_address(_endpoint() or '')!r} or the region is not valid. "
            "Set AWS_ENDPOINT_URL to a URL such as https://HOST:PORT, and AWS_REGION to a name such as us-east-1."
        ) from None
    if os.environ.get(REQUESTER_PAYS_VARIABLE, "").strip().lower() == "requester":
        client.meta.events.register("before-sign.s3", _accept_charges)
    return _Connection(client, anonymous, started)


def _presigns_for_the_global_host(client: Any) -> bool:
    """Return whether the client would presign for BUCKET.s3.amazonaws.com, whatever its region.

    botocore does so for Amazon S3 unless an addressing style is chosen. That host does not serve the newer regions,
    nor a new bucket. Other stores keep botocore's default style, since few have a host name for each bucket.
    """
    style = (client.meta.config.s3 or {}).get("addressing_style", "auto")
    return style == "auto" and _AMAZON_ENDPOINT.fullmatch(client.meta.endpoint_url) is not None


def _accept_charges(request: Any, **event: Any) -> None:
    """Tell a requester-pays bucket that we pay. A signed URL says so in its query, since it is sent with no headers."""
    # botocore does not document this flag, and has no other way to tell, so test_private_calls.py watches it.
    if request.context.get("is_presign_request"):
        separator = "&" if "?" in request.url else "?"
        request.url += f"{separator}x-amz-request-payer=requester"
    else:
        request.headers["x-amz-request-payer"] = "requester"


@contextmanager
def _explained(address: S3Address) -> Iterator[None]:
    """Turn botocore's errors in this block into ours, and keep its secrets out of the log meanwhile.

    botocore's own messages are not passed on where they may quote a URL, or what a credential process printed.
    """
    from botocore import exceptions, parsers

    context_token = _in_our_call.set(True)
    try:
        yield
    except exceptions.SSLError:
        raise StorageError(
            f"{address}: the store's certificate is not trusted, or it does not speak HTTPS. "
            f"Check AWS_ENDPOINT_URL, or set {CERTIFICATE_VARIABLE} to your authority's PEM file."
        ) from None
    except exceptions.ConnectionError:
        raise RetryableError(f"cannot be reached ({public_address(_endpoint() or 'AWS')})", unreachable=True) from None
    except (exceptions.HTTPClientError, exceptions.IncompleteReadError, parsers.ResponseParserError):
        raise RetryableError("stalls, drops the connection, or does not speak S3") from None
    except exceptions.ParamValidationError:
        raise UsageError(f"{address} is not the address of an object. Write s3://BUCKET/PATH.") from None
    except (exceptions.ProfileNotFound, exceptions.PartialCredentialsError, exceptions.ConfigParseError) as error:
        raise UsageError(f"{address}: {error}. Check the AWS_* variables and the files in ~/.aws.") from None
    except exceptions.MissingDependencyException:
        raise UsageError(
            f"{address}: these AWS settings, such as a profile from `aws login`, need botocore's crt extra. "
            'Install "botocore[crt]", or this package with its s3 extra.'
        ) from None
    # A RuntimeError is how botocore says that renewed credentials have expired too.
    except (exceptions.BotoCoreError, exceptions.ClientError, RuntimeError) as error:
        raise StorageError(
            f"{address}: no AWS credentials could be had ({type(error).__name__}). "
            "`aws sts get-caller-identity` shows why. Log in again, or set AWS_NO_SIGN_REQUEST=true if it is public."
        ) from None
    finally:
        _in_our_call.reset(context_token)


def _after_fork_in_child() -> None:
    """Make a forked child start without the parent's clients, and with a lock that nobody holds."""
    global _connections, _lock
    _connections = {}
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork_in_child)

# These loggers write signatures, tokens and keys, so they are silenced during our calls. Other users of botocore in
# the process keep their logs.
for _name in ("auth", "credentials", "endpoint", "hooks", "parsers", "utils"):
    logging.getLogger(f"botocore.{_name}").addFilter(lambda record: not _in_our_call.get())
