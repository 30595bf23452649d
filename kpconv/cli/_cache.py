"""`kpconv cache`."""

from typing import Annotated

import typer
from typer import Option


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove it; it is rebuilt on demand.")] = False,
) -> None:
    """Show where subsampled clouds are kept, and their size."""
    from kpconv.data._cache import cache_files, describe_cache

    if clear:
        for file in cache_files():
            file.unlink(missing_ok=True)
    typer.echo(describe_cache())
