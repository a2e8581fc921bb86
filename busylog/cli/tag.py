"""`busylog tag`"""

from pathlib import Path

import click

from busylog._base.text import did_you_mean
from busylog.reading import labels, read
from busylog.tools import catalog, layout

_LONGEST_TAG = 64  # W&B's limit.


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("tags", nargs=-1, metavar="[TAG]...")
@click.option("--remove", is_flag=True, help="Take these tags off.")
@click.option("--note", metavar="TEXT", help='Replace the run\'s note. "" clears it.')
def tag(run: Path, tags: tuple[str, ...], remove: bool, note: str | None) -> None:
    """Tag a live or an ended run, or give it a note. Then print its tags and its note."""
    reader = read(catalog.one_folder(run))
    if remove and not tags:
        raise click.UsageError("--remove needs the tags to take off")
    for each in tags:
        if remove and each not in reader.tags:
            raise click.UsageError(f"the run has no tag {each!r}. {did_you_mean(each, reader.tags)}")
        if not 0 < len(each) <= _LONGEST_TAG:
            raise click.UsageError(f"a tag has 1 to {_LONGEST_TAG} characters, unlike {each!r:.100}")
    if tags or note is not None:
        added, removed = ([], list(tags)) if remove else (list(tags), [])
        labels.store(reader.run_dir, labels.Change(reader.id, added, removed, note))
    layout.echo(layout.facts([("tags", ", ".join(reader.tags) or "-"), ("note", reader.note or "-")]))
