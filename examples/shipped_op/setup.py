import torch
from setuptools import setup

from opbuild.build_backend import shipping

left_out = [] if torch.version.cuda else ["csrc/*.cu"]
setup(**shipping("shipped_op:Builder", cuda_archs="8.0 9.0+PTX"), exclude_package_data={"shipped_op": left_out})
