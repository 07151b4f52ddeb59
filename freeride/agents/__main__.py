import sys

from freeride.cli import main

if __name__ == "__main__":
    main(["agents", *sys.argv[1:]])
