"""Takes over the builds of CMake and Meson."""
