"""`kpconv doctor`."""

import typer


def doctor() -> None:
    """Show which back ends are live, and check each against the reference."""
    from kpconv.report._installation import check_installation

    all_well = True
    for name, finding, is_fault in check_installation():
        typer.echo(f"{name:14}{'FAULT: ' * is_fault}{finding}")
        all_well &= not is_fault
    raise typer.Exit(0 if all_well else 1)
