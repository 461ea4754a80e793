"""What a store's refusals mean. Only their codes are shown, since their text may quote a signature or a token."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from nra_reader.errors import StorageError
from nra_reader.storage.addresses import S3Address
from nra_reader.storage.retry import RetryableError
from nra_reader.units import format_duration

REQUESTER_PAYS_VARIABLE = "AWS_REQUEST_PAYER"
# A clock that is this far off may be why a signature is refused. S3 allows 15 minutes, and other stores less.
_SKEW_SECONDS = 240
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_WRONG_REGION = (
    "AuthorizationHeaderMalformed",
    "AuthorizationQueryParametersError",
    "IllegalLocationConstraintException",
)
# Cloudflare R2 answers this to the name of an AWS region, and takes "auto" for every bucket.
_UNKNOWN_REGION = "InvalidRegionName"
# These codes mean a temporary failure, though S3 sends them with a status that is otherwise final.
_TEMPORARY = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "KMS.ThrottlingException",
    "RequestTimeout",
    "SlowDown",
)
_PERMISSIONS = {
    "get_object": "s3:GetObject and s3:ListBucket",
    "head_object": "s3:GetObject and s3:ListBucket",
    "list_objects_v2": "s3:ListBucket",
    "list_object_versions": "s3:ListBucketVersions",
    "delete_object": "s3:DeleteObject",
    "list_multipart_uploads": "s3:ListBucketMultipartUploads",
    "list_parts": "s3:ListMultipartUploadParts",
    "abort_multipart_upload": "s3:AbortMultipartUpload",
}


class Refusal(NamedTuple):
    """What can safely be kept of a store's error response."""

    status: int
    code: str
    # The region in which the store says that the bucket is, or "".
    region: str
    # How many seconds this machine's clock is ahead of the store's.
    skew: float
    # Whether the cause is the KMS key that encrypts the object.
    about_kms: bool

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], code: str, region: str, message: str) -> "Refusal":
        """Return the Refusal for the parts of an error response.

        The code and the region may be shown to the user, so each is dropped unless it has the expected form. The
        message is only searched for a mention of KMS.
        """
        skew = 0.0
        with suppress(KeyError, ValueError, OverflowError):
            skew = time.time() - parsedate_to_datetime(headers["Date"]).timestamp()
        region = headers.get("X-Amz-Bucket-Region") or region
        if code == _UNKNOWN_REGION:
            region = "auto"
        if not re.fullmatch(r"[a-z0-9-]{1,40}", region):
            region = ""
        if not re.fullmatch(r"[A-Za-z.]{1,60}", code):
            code = ""
        # A missing permission on the key is a plain AccessDenied, and only its message tells it from the others.
        about_kms = code.startswith("KMS.") or bool(re.search(r"perform: kms:|AWS KMS", message))
        return cls(status, code, region, skew, about_kms)

    @classmethod
    def of_xml(cls, status: int, headers: Mapping[str, str], body: bytes) -> "Refusal":
        """Return the Refusal for an error response whose body is S3's XML, which may be cut short or missing."""
        fields = dict(re.findall(r"<(Code|Region|Message)>([^<]*)<", body.decode(errors="replace")))
        return cls.of(status, headers, fields.get("Code", ""), fields.get("Region", ""), fields.get("Message", ""))

    def raise_if_passing(self) -> None:
        """Raise RetryableError if the same request could succeed after a wait, whatever the status says."""
        if self.code in _TEMPORARY:
            raise RetryableError(f"answers {self.code}", status=self.status)

    @property
    def may_be_stale(self) -> bool:
        """Whether the signature, its credentials or its region could be the cause."""
        return self.status in (301, 307, 400, 401, 403)


class S3Error(StorageError):
    """A store refused a request for good."""

    status = 0
    code = ""

    @classmethod
    def of(cls, address: S3Address, operation: str, refusal: Refusal, *, anonymous: bool) -> "S3Error":
        """Return the error that explains why an operation was refused. `anonymous` means no credentials were sent."""
        cause, advice = _explain(address, operation, refusal, anonymous)
        status_and_code = f"{refusal.status} {refusal.code}".rstrip()
        cause += f" ({status_and_code})"
        error = cls(f"{address}: {cause}. {advice}", cause=cause, advice=advice)
        error.status = refusal.status
        error.code = refusal.code
        return error


def _explain(address: S3Address, operation: str, refusal: Refusal, anonymous: bool) -> tuple[str, str]:
    """Return the likeliest cause of a refusal, and the advice that goes with it."""
    status, code, region, skew, about_kms = refusal
    if code == "NoSuchBucket":
        return f"there is no bucket {address.bucket}", "Check its name and AWS_ENDPOINT_URL, or create it."
    if status == 404:
        return "there is no such object", "Check the path and AWS_ENDPOINT_URL."
    if code == _UNKNOWN_REGION:
        return "the store does not know the region", "Set AWS_REGION to one of its own, which for R2 is auto."
    if status in (301, 307) or code in _WRONG_REGION:
        if region:
            return f"the bucket is in the region {region}", f"Set AWS_REGION={region}, and check AWS_ENDPOINT_URL."
        return "the bucket is in another region", "Set AWS_REGION to the bucket's, and check AWS_ENDPOINT_URL."
    if code == "InvalidObjectState":
        return "the object is in cold storage", "Restore it first, or leave it out."
    if code == "RequestTimeTooSkewed" or (refusal.may_be_stale and not anonymous and abs(skew) > _SKEW_SECONDS):
        direction = "ahead of" if skew > 0 else "behind"
        how = f"{format_duration(abs(skew))} {direction}" if abs(skew) > 2 else "far from"
        return f"this machine's clock is {how} the store's", "Set the clock: a signature holds the time."
    if code in _EXPIRED:
        return "the credentials have expired", "Log in again, or use a profile or a role, which renew themselves."
    if code in _BAD_KEYS:
        return "the store does not accept the credentials", (
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_ENDPOINT_URL. "
            "For a public bucket, set AWS_NO_SIGN_REQUEST=true."
        )
    if code.startswith("KMS."):
        return "the KMS key cannot be used", "Check that the bucket's KMS key exists, is enabled and is in its region."
    if (status in (401, 403) or about_kms) and anonymous:
        return "access is denied, and no credentials were sent", (
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and leave AWS_NO_SIGN_REQUEST unset."
        )
    if about_kms:
        return "access to the KMS key is denied", (
            "Use credentials that have kms:Decrypt on the bucket's KMS key, and to write, kms:GenerateDataKey too."
        )
    if status in (401, 403):
        # S3 does not say when a bucket refuses because its requesters pay, and the answer to a HEAD has no message.
        return "access is denied", (
            f"Check the path, and use credentials that have {_PERMISSIONS.get(operation, 's3:PutObject')} there, "
            "and access to the bucket's KMS key if it has one. "
            f"If the bucket charges its requesters, set {REQUESTER_PAYS_VARIABLE}=requester to accept the charges."
        )
    return f"the store refuses to {operation.replace('_', ' ')}", (
        "Check that AWS_ENDPOINT_URL names an S3 store, and that AWS_REGION is one of its regions."
    )
