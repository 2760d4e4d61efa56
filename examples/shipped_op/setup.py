from setuptools import setup

from opbuild.build_backend import shipping

setup(**shipping("shipped_op:Builder"))
