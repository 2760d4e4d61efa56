"""Asks the CUDA driver for its devices. Also runs as a script, so it imports nothing of opbuild's."""

from __future__ import annotations

import ctypes
import json
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_KNOWN = {
    34: "only the driver's stub library is installed",
    100: "the driver sees no device",
    803: "the driver's library and kernel module differ in version",
}


def query() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"devices": [], "driver": 0, "problem": "no NVIDIA driver is installed"}

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise RuntimeError(_KNOWN.get(code, f"{name} returned error {code}"))

    def number(name: str, *arguments: int) -> int:
        out = ctypes.c_int()
        call(name, ctypes.byref(out), *arguments)
        return out.value

    devices, version = [], 0
    try:
        version = number("cuDriverGetVersion")
        call("cuInit", 0)
        for ordinal in range(number("cuDeviceGetCount")):
            device, name = number("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
            call("cuDeviceGetName", name, len(name), device)
            capability = [number("cuDeviceGetAttribute", key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)]
            devices.append([name.value.decode(errors="replace"), capability])
    except (RuntimeError, AttributeError) as error:
        return {"devices": [], "driver": version, "problem": str(error)}
    return {"devices": devices, "driver": version, "problem": "" if devices else _KNOWN[100]}


if __name__ == "__main__":
    print("\nGPUS", json.dumps(query()))
