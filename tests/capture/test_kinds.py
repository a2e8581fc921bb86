"""A kind of event is declared in one file."""

import shutil
from pathlib import Path

from support import scripts

import busylog

NEW_KIND = """
from busylog.capture.arrays import Array
from busylog.capture.kinds.base import Capture, Fields, Named, declare

class Embedding(Named):
    pass

class _Stored(Fields):
    name: str
    data: list[float]

@declare(Embedding, _Stored)
def take(event: Embedding, capture: Capture) -> None:
    capture.copies.add(values := Array(capture.name, event.data))
    capture.put(_Stored(capture.name, lambda: values.flat().tolist()))
"""


def test_one_new_file_is_emitted_journalled_and_read_back(run_dir, tmp_path):
    package = shutil.copytree(Path(busylog.__file__).parent, tmp_path / "busylog")  # Beside the script.
    (package / "capture" / "kinds" / "embedding.py").write_text(NEW_KIND)
    emit = """
        from busylog.capture.kinds.embedding import Embedding
        with Bus(run_dir, [Jsonl()], strict=True) as bus:
            bus.emit(Embedding("words", [0.5, 2], 3, prefix="val"))
    """
    scripts.run(emit, run_dir)
    read_back = (
        "[event] = read(run_dir).events(); print(type(event).__name__, event.name, event.step, event.data)"
    )
    assert scripts.run(read_back, run_dir).stdout == "Embedding val/words 3 [0.5, 2.0]\n"
    assert '"type": "Embedding"' in (run_dir / "events.jsonl").read_text()
