"""Takes one of the SDK's artifacts apart into files and plain data in the run's folder, and builds it again.

`artifacts/TOKEN/` has its files, `TOKEN.json` whatever else the journal's call lacks, and `TOKEN.answer` what
W&B said once it had them.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from busylog._base import files

_KEPT = (
    "_type", "_client_id", "_sequence_client_id", "_base_id", "_incremental",
    "_ttl_duration_seconds", "_ttl_is_inherited", "_ttl_changed",
)  # fmt: skip
_OF_AN_ENTRY = ("path", "digest", "ref", "size", "extra", "birth_artifact_id")
_WAYS = ("distributed_id", "finalize", "is_user_created", "use_after_commit")


def take_apart(artifact: Any, staged: Path, ways: dict[str, Any]) -> None:
    """`ways` are further arguments of the SDK's `_log_artifact`."""
    from wandb.sdk.artifacts.staging import get_staging_dir

    staged.mkdir(parents=True)
    elsewhere, sdks_own = [], get_staging_dir()
    for entry in artifact.manifest.entries.values():
        if not (entry.local_path and os.path.exists(entry.local_path)):
            elsewhere.append({name: getattr(entry, name) for name in _OF_AN_ENTRY})
            continue
        if not (target := Path(os.path.normpath(staged / entry.path))).is_relative_to(staged):
            raise ValueError(f"a file's name must lie inside its artifact, unlike {entry.path!r}")
        target.parent.mkdir(parents=True, exist_ok=True)
        if Path(entry.local_path).is_relative_to(sdks_own):
            entry.local_path = str(shutil.move(entry.local_path, target))
        else:
            files.link_or_copy(entry.local_path, target)
    kept = {name: getattr(artifact, name) for name in _KEPT if hasattr(artifact, name)}
    staged.with_suffix(".json").write_text(json.dumps({"kept": kept, "entries": elsewhere, "ways": ways}))


def log_again(run: Any, staged: Path, described: dict[str, Any], aliases: Any, tags: Any) -> Any:
    import wandb
    from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

    rest: dict[str, Any] = {"kept": {}, "entries": [], "ways": {}}
    with suppress(FileNotFoundError):  # Version 0.2.0 had no such file.
        rest = json.loads(staged.with_suffix(".json").read_text())
        described = described | {"type": "unspecified"}  # The SDK keeps some types for itself.
    artifact = wandb.Artifact(**described)
    vars(artifact).update({name: value for name, value in rest["kept"].items() if name in _KEPT})
    artifact.add_dir(str(staged), skip_cache=True, policy="immutable")
    for entry in rest["entries"]:  # Never with a local path, as the folder may be a stranger's.
        artifact.manifest.add_entry(ArtifactManifestEntry(**{name: entry[name] for name in _OF_AN_ENTRY}))
    ways = {name: value for name, value in rest["ways"].items() if name in _WAYS}
    run._log_artifact(artifact, aliases=aliases, tags=tags, **ways)
    return artifact


def wait_and_answer(artifact: Any, staged: Path) -> None:
    answer = {"error": "W&B did not take it"}
    try:
        answer = {"name": artifact.wait().qualified_name}
    except Exception as error:
        answer["error"] = str(error)
        raise
    finally:
        with suppress(OSError), files.replacing(staged.with_suffix(".answer")) as scratch:
            scratch.write_text(json.dumps(answer))


def answer_for(staged: Path) -> dict[str, str] | None:
    with suppress(FileNotFoundError):
        return dict(json.loads(staged.with_suffix(".answer").read_text()))
    return None
