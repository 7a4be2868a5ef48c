"""What a command tells its user on the way."""

import sys


def say(text: str) -> None:
    print(f"meshwright: {text}", file=sys.stderr, flush=True)
