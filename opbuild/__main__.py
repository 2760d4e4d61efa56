"""python -m opbuild"""

import sys

from opbuild.cli.main import main

sys.exit(main())
