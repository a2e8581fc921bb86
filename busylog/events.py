"""The events that a script emits and a subscriber receives. Each is declared in `capture/kinds`.

Building an event checks nothing and copies nothing: `Bus.emit` does both. A subscriber gets a new
event of the same class, with the step and wall time filled in, the prefix applied, and host data only.
"""

from busylog.capture.kinds.alert import Alert as Alert
from busylog.capture.kinds.alert import AlertLevel as AlertLevel
from busylog.capture.kinds.audio import Audio as Audio
from busylog.capture.kinds.base import Event as Event
from busylog.capture.kinds.custom import GenericEvent as GenericEvent
from busylog.capture.kinds.file import File as File
from busylog.capture.kinds.histogram import Bins as Bins
from busylog.capture.kinds.histogram import Histogram as Histogram
from busylog.capture.kinds.hparams import HParams as HParams
from busylog.capture.kinds.image import Image as Image
from busylog.capture.kinds.log import Log as Log
from busylog.capture.kinds.metrics import Metrics as Metrics
from busylog.capture.kinds.progress import Progress as Progress
from busylog.capture.kinds.rewind import Rewind as Rewind
from busylog.capture.kinds.table import Table as Table
from busylog.capture.kinds.text import Text as Text
from busylog.capture.kinds.vector import Vector as Vector
from busylog.capture.kinds.video import Video as Video
from busylog.journal.records import Span as Span
from busylog.journal.records import Status as Status
from busylog.reduce.sums import Reduction as Reduction

CHARTED: tuple[type[Event], ...] = (Metrics, HParams, Text, Image, Audio, Video, Histogram, Table, Rewind)
"""What every backend with charts takes."""
