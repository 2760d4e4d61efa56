"""Metadata is in pyproject.toml, and prebuilding in opbuild/build_backend.py."""

import os
import sys

from setuptools import setup

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from opbuild.build_backend import SETUP

setup(**SETUP)
