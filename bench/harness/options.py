"""The command line options that several suites take."""

from argparse import ArgumentParser, BooleanOptionalAction, RawDescriptionHelpFormatter
from typing import Any

_SHARED: dict[str, dict[str, Any]] = {
    "model": {"help": "a hub id or a folder"},
    "--device": {"default": "auto"},
    "--dtype": {"default": "auto"},
    "--rounds": {"type": int, "default": 3},
    "--tune": {"action": BooleanOptionalAction, "default": True},
}


def suite_parser(module: str, description: str | None, *shared: str) -> ArgumentParser:
    """The parser of `python -m MODULE`, with the shared options that are named."""
    parser = ArgumentParser(
        f"python -m {module}", description=description, formatter_class=RawDescriptionHelpFormatter
    )
    for name in shared:
        parser.add_argument(name, **_SHARED[name])
    return parser
