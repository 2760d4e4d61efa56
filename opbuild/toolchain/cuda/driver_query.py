"""Asks the CUDA driver for its devices. A bare child process imports this module, so its imports must stay few."""

from __future__ import annotations

import ctypes

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_KNOWN = {
    34: "only the driver's stub library is installed",
    100: "the driver sees no device",
    803: "the driver's library and kernel module differ in version",
}


_Version = tuple[int, int]


def query() -> tuple[tuple[tuple[str, _Version], ...], _Version | None, str]:
    """Return the fields of a `Gpus`: the devices, the driver's version, and why there is no device."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (), None, "no NVIDIA driver is installed"

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise RuntimeError(_KNOWN.get(code, f"{name} returned error {code}"))

    def number(name: str, *arguments: int) -> int:
        out = ctypes.c_int()
        call(name, ctypes.byref(out), *arguments)
        return out.value

    devices, version = [], None
    try:
        if encoded := number("cuDriverGetVersion"):
            version = (encoded // 1000, encoded % 1000 // 10)
        call("cuInit", 0)
        for ordinal in range(number("cuDeviceGetCount")):
            device, name = number("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
            call("cuDeviceGetName", name, len(name), device)
            major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
            minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
            devices.append((name.value.decode(errors="replace"), (major, minor)))
    except (RuntimeError, AttributeError) as error:
        return (), version, str(error)
    return tuple(devices), version, "" if devices else _KNOWN[100]
