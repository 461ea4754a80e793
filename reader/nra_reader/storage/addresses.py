"""Parsing the addresses of remote things, and showing them without their secrets."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from nra_reader.errors import UsageError

_REPO_TYPES = {"datasets": "dataset", "models": "model", "spaces": "space"}
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
# The Hub's own refs are the only revisions whose slashes need no escape.
_REVISION = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/]+"
_REPO = re.compile(rf"({_NAME}/{_NAME})(?:@({_REVISION}))?(?:/(.*))?", re.DOTALL)
_CREDENTIALS = re.compile(r"^([a-z][a-z0-9+.-]*://)[^/?#]*@", re.IGNORECASE)


class HubAddress(NamedTuple):
    """A repo on the Hugging Face Hub, or a path in one."""

    repo_type: str  # "dataset", "model" or "space", as huggingface_hub spells them
    repo_id: str
    revision: str | None
    path: str  # "" for the whole repo

    def __str__(self) -> str:
        """Return the address as `hf://[datasets/]ORG/REPO[@REVISION][/PATH]`."""
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        prefix = "" if self.repo_type == "model" else f"{self.repo_type}s/"
        path = f"/{self.path}" if self.path else ""
        return f"hf://{prefix}{self.repo_id}{revision}{path}"


class S3Address(NamedTuple):
    """A bucket, or an object or a prefix in one."""

    bucket: str
    key: str  # as it is stored, with no escapes; "" for the whole bucket

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}" if self.key else f"s3://{self.bucket}"

    def child(self, path: str) -> "S3Address":
        """Return the address of `path` in this folder. An empty `path` gives the prefix of the folder's keys."""
        key = f"{self.key.removesuffix('/')}/{path}" if self.key else path
        return self._replace(key=key)


def parse_s3_address(text: str) -> S3Address:
    """Parse `s3://BUCKET[/KEY]`. Raise a UsageError if it is malformed or holds credentials."""
    bucket, _, key = text[len("s3://") :].partition("/")
    if "@" in text and ":" in bucket:
        # A secret key may hold a slash, so the message shows no part of the address.
        raise UsageError("An s3:// address takes no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if not is_s3(text) or not re.fullmatch(_NAME, bucket):
        raise UsageError(
            f"{public_address(text)} is not the address of a bucket. "
            "Write s3://BUCKET/PATH, and name a store other than AWS in AWS_ENDPOINT_URL."
        )
    return S3Address(bucket, key)


def parse_hub_address(text: str) -> HubAddress:
    """Parse `hf://[datasets/]ORG/REPO[@REVISION][/PATH]`. With no type before it, the repo is a model's."""
    rest = text[len("hf://") :] if is_hub(text) else ""
    prefix, _, after_prefix = rest.partition("/")
    if prefix in _REPO_TYPES:
        rest = after_prefix
    match = _REPO.fullmatch(rest)
    path = match[3] if match and match[3] else ""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if match is None or ".." in parts or prefix == "buckets":
        raise UsageError(
            f"{public_address(text)} is not the address of a Hub repo. "
            "Write hf://datasets/ORG/REPO[@REVISION][/PATH], or hf://ORG/REPO for a model."
        )
    revision = unquote(match[2]) if match[2] else None
    return HubAddress(_REPO_TYPES.get(prefix, "model"), match[1], revision, "/".join(parts))


def is_hub(text: str) -> bool:
    return text[:5].lower() == "hf://"


def is_s3(text: str) -> bool:
    return text[:5].lower() == "s3://"


def is_remote(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://", "hf://", "s3://"))


def public_address(text: str) -> str:
    """Return an address as it may be shown or recorded: without credentials, or a query, which may be a signature."""
    if is_hub(text) or "://" not in text:
        return text
    if is_s3(text):
        # An s3:// address has no query, and its key may hold ? and #. So only credentials are cut.
        return re.sub(r"(?<=://)[^/]*:.*@|(?<=://)[^/]*@", "", text, count=1)
    return re.split(r"[?#]", _CREDENTIALS.sub(r"\1", text), maxsplit=1)[0]
