"""`python -m reach_project.secret_files FILE...` generates each secret that does not exist yet."""

import sys
from pathlib import Path

from reach_project.environment import read_or_create_secret

if __name__ == "__main__":
    for name in sys.argv[1:]:
        read_or_create_secret(Path(name))
