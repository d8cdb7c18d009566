import sys

from castwise.cli import main

sys.exit(main())
