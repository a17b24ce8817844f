"""Removes the parts that a killed upload leaves in S3, where no listing shows them and they are still paid for.

obstore has no call for this and hands out no keys. So the two requests are signed here, with keys from the environment.
"""

import contextlib
import datetime
import hashlib
import hmac
import http.client
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from xml.etree import ElementTree

from ddpjob.storage.buckets.client import Bucket

_SECONDS = 30
_NO_BODY = hashlib.sha256().hexdigest()


def abort(bucket: Bucket, name: str = "") -> None:
    """Of one object, or of all under the URI. Raises OSError if it is worth another try."""
    if not (bucket.uri.startswith("s3://") and {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} <= os.environ.keys()):
        return
    address = urllib.parse.urlsplit(bucket.address())
    region = urllib.parse.parse_qs(address.query)["X-Amz-Credential"][0].split("/")[-3]
    root = address._replace(path=address.path.removesuffix("object"), query="")
    # A server may not allow it, or not know it. Its own rules must then remove the parts.
    with contextlib.suppress(urllib.error.HTTPError, http.client.HTTPException, ElementTree.ParseError):
        listing = _send("GET", root, region, {"uploads": "", "prefix": bucket.prefix + name})
        for upload in ElementTree.fromstring(listing).iterfind("{*}Upload"):
            key, number = upload.findtext("{*}Key", ""), upload.findtext("{*}UploadId", "")
            if key.startswith(bucket.prefix + name):
                _send("DELETE", root._replace(path=root.path + urllib.parse.quote(key)), region, {"uploadId": number})


def _send(method: str, url: urllib.parse.SplitResult, region: str, parameters: Mapping[str, str]) -> bytes:
    """With AWS Signature Version 4."""
    now = f"{datetime.datetime.now(datetime.timezone.utc):%Y%m%dT%H%M%SZ}"
    query = urllib.parse.urlencode(sorted(parameters.items()), quote_via=urllib.parse.quote)
    headers = {"host": url.netloc, "x-amz-content-sha256": _NO_BODY, "x-amz-date": now}
    if token := os.environ.get("AWS_SESSION_TOKEN"):
        headers["x-amz-security-token"] = token
    lines, names = "".join(f"{name}:{value}\n" for name, value in headers.items()), ";".join(headers)
    request = "\n".join([method, url.path, query, lines, names, _NO_BODY])
    scope = [now[:8], region, "s3", "aws4_request"]
    text = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()])
    signature = f"AWS4{os.environ['AWS_SECRET_ACCESS_KEY']}".encode()
    for word in (*scope, text):
        signature = hmac.digest(signature, word.encode(), "sha256")
    credential = "/".join([os.environ["AWS_ACCESS_KEY_ID"], *scope])
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, Signature={signature.hex()}"
    )
    signed = urllib.request.Request(url._replace(query=query).geturl(), headers=headers, method=method)
    with urllib.request.urlopen(signed, timeout=_SECONDS) as answer:
        return bytes(answer.read())
