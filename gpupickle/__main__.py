import sys

from gpupickle.cli import main

sys.exit(main())
