"""`python -m fusetrace`."""

import sys

from fusetrace._cli import main

if __name__ == "__main__":
    sys.exit(main())
