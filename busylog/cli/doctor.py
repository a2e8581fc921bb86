"""`busylog doctor`"""

import os
from pathlib import Path

import click
import msgspec

from busylog._base.files import located
from busylog._base.text import printable
from busylog.tools import layout
from busylog.tools.doctor import Finding, check_machine


@click.command()
@click.argument("run_dir", default=".", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every figure.")
def doctor(run_dir: Path, as_json: bool) -> None:
    """Check that logging works on this machine, and on each of its GPUs.

    RUN_DIR is where runs will go, by default the working folder. Nothing is left there, and nothing is
    contacted. The exit code is 1 if a check fails; having no GPU is no failure.
    """
    os.environ.pop("BUSYLOG_DISABLED", None)  # The checks need a bus that works.
    folder = located(run_dir)
    findings = check_machine(folder)
    gpus = {}
    for index in range(len(findings["gpus"].figures.get("names", ()))):
        from busylog.tools.gpu_checks import check_gpu

        gpus[f"cuda:{index}"] = check_gpu(index)
    is_ok = all(finding.ok for group in (findings, *gpus.values()) for finding in group.values())
    if as_json:
        report = {"ok": is_ok, "folder": printable(str(folder)), "checks": findings, "gpus": gpus}
        click.echo(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        lines = layout.facts(
            [(name, "ok" if each.ok else "FAILED", each.text) for name, each in findings.items()]
        )
        if gpus:
            lines += ["", *_gpu_lines(gpus)]
        layout.echo([*lines, "", "Every check passed." if is_ok else "Some checks failed."])
    if not is_ok:
        raise SystemExit(1)


def _gpu_lines(gpus: dict[str, dict[str, Finding]]) -> list[str]:
    rows = [["", *gpus["cuda:0"]]]
    reasons = []
    for gpu, found in gpus.items():
        rows.append([gpu, *(each.text if each.ok else "FAILED" for each in found.values())])
        for name, finding in found.items():
            if why := finding.advice if finding.ok else finding.text:
                reasons.append(layout.styled(f"{gpu} {name}: {why}", None if finding.ok else "red"))
    return layout.table([layout.Column(cells) for cells in zip(*rows, strict=True)]) + reasons
