"""Names made from content."""

import hashlib
import json
from typing import Any


def content_id(content: Any) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode())[:10]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
