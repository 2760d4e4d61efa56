"""Computes SHA-256 digests of values and files. Stores hold these digests, so the results must never change."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path


def for_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def for_file(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()
