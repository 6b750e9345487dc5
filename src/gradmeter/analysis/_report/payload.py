"""Packs the report's data into one compressed string. `data.js` unpacks it.

Names travel inside it too, so nothing that a user wrote is ever part of a script.
"""

import base64
import json
import zlib
from typing import Any

import numpy as np


class Payload:
    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0

    def steps(self, steps: np.ndarray) -> dict[str, Any]:
        """Whole numbers in order, as their differences, which compress far better."""
        return self._add(np.diff(steps, prepend=0).astype("<f8"), keep=8) | {"running": True}

    def floats(self, values: np.ndarray, coarse: bool = False) -> dict[str, Any]:
        """As float32, or if `coarse` as its upper half, which is good to 0.4%."""
        largest = np.finfo(np.float32).max / 2
        single = np.where(np.isfinite(values), values.clip(-largest, largest), values).astype("<f4").ravel()
        if coarse:
            single = (single.view("<u4") + np.uint32(0x8000) * np.isfinite(single)).view("<f4")
        return self._add(single, keep=2 if coarse else 4)

    def encode(self, data: Any) -> str:
        header = json.dumps(data, separators=(",", ":"), allow_nan=False).encode()
        whole = b"".join([len(header).to_bytes(4, "little"), header, *self._chunks])
        return base64.b64encode(zlib.compress(whole)).decode()

    def _add(self, array: np.ndarray, keep: int) -> dict[str, Any]:
        """Stores the top `keep` bytes of each number, with like bytes together."""
        planes = array.view(np.uint8).reshape(len(array), array.itemsize)[:, -keep:].T.tobytes()
        self._chunks.append(planes)
        self._size += len(planes)
        return {"at": self._size - len(planes), "count": len(array), "bytes": keep}
