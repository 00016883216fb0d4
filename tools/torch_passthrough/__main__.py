import sys

from torch_passthrough.cli import main


if __name__ == "__main__":
    sys.exit(main())
