"""`busylog why`"""

import json
import textwrap
from pathlib import Path

import click

from busylog._base.text import duration, printable
from busylog.reading.json_lines import json_safe
from busylog.reading.run import read
from busylog.tools import catalog, layout

_PARTS = {"repeated": "repeating steps", "unknown": "not recorded"}


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each rank's state.")
def why(run: Path, as_json: bool) -> None:
    """Say why a job died, hung or slowed, or what each of its ranks is doing now."""
    found = read(catalog.one_folder(run)).why()
    if as_json:
        click.echo(json.dumps(json_safe(found), indent=2))
        return
    rows = list(found["evidence"])
    if (whole := sum(found["seconds"].values())) >= 1:
        parts = (
            f"{duration(each)} {_PARTS.get(name, name)}" for name, each in found["seconds"].items() if each
        )
        rows.append(("time", f"{duration(whole)} in all: {', '.join(parts)}"))
    if found["advice"]:
        rows.append(("try", found["advice"]))
    verdict = textwrap.wrap(printable(found["verdict"]), layout.width(), break_on_hyphens=False)
    layout.echo(
        [*(layout.styled(line, bold=True) for line in verdict), *(["", *layout.facts(rows)] if rows else [])]
    )
