import sys

from opreg._cli import main

sys.exit(main())
