"""Tells a bucket's URI, such as `s3://bucket/folder`, from a path, and checks it, for both operator and trainer."""

import re

# A bucket, and a folder in it. No part may be empty, `.` or `..`, and there is no room for a key.
URI = r"^(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9._-]*(/[.]*[^/.?#\\\x00-\x1f\x7f][^/?#\\\x00-\x1f\x7f]*)*/?$"


def is_uri(place: object) -> bool:
    """Also one that `why_no_uri` refuses, and one that `Path` has left a single slash: neither is meant as a folder."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]+://|(s3|gs|az):/", str(place)))


def why_no_uri(text: str) -> str | None:
    if re.fullmatch(URI, text):
        return None
    if re.search(r"://[^/]*[:@]|\?", text):  # it is not repeated, since it may hold a key
        return "a URI names only a bucket and a folder, as s3://bucket/folder does. Give keys and endpoint as variables"
    return f"{text!r} is not a bucket's URI. Write s3://bucket/folder, gs://bucket/folder or az://container/folder"
