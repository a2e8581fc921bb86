"""The events that a script emits and a subscriber receives. Each is declared in `capture/kinds`.

Building an event checks nothing and copies nothing: `Bus.emit` does both. A subscriber gets a new
event of the same class, with the step and wall time filled in, the prefix applied, and host data only.
"""

from busylog.capture.kinds.alert import Alert, AlertLevel
from busylog.capture.kinds.audio import Audio
from busylog.capture.kinds.base import Event
from busylog.capture.kinds.custom import GenericEvent
from busylog.capture.kinds.file import File
from busylog.capture.kinds.histogram import Bins, Histogram
from busylog.capture.kinds.hparams import HParams
from busylog.capture.kinds.image import Image
from busylog.capture.kinds.log import Log
from busylog.capture.kinds.metrics import Metrics
from busylog.capture.kinds.progress import Progress
from busylog.capture.kinds.rewind import Rewind
from busylog.capture.kinds.table import Table
from busylog.capture.kinds.tensorboard_record import TensorBoardRecord
from busylog.capture.kinds.text import Text
from busylog.capture.kinds.vector import Vector
from busylog.capture.kinds.video import Video
from busylog.journal.records import Span, Status
from busylog.reduce.sums import Reduction

__all__ = [
    "Alert",
    "AlertLevel",
    "Audio",
    "Bins",
    "Event",
    "File",
    "GenericEvent",
    "HParams",
    "Histogram",
    "Image",
    "Log",
    "Metrics",
    "Progress",
    "Reduction",
    "Rewind",
    "Span",
    "Status",
    "Table",
    "TensorBoardRecord",
    "Text",
    "Vector",
    "Video",
]

CHARTED: tuple[type[Event], ...] = (Metrics, HParams, Text, Image, Audio, Video, Histogram, Table, Rewind)
"""What every backend with charts takes."""
