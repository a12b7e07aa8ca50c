"""`python -m nbsafe` is the `nbsafe` command."""

import sys

from nbsafe.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
