"""Samples to 16-bit WAV files."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from busylog._base import files


def store(samples: NDArray[Any], full_scale: float, rate: int, target: Path) -> float:
    """Writes a WAV file, and returns the peak amplitude. The shorter of two dimensions is the channels."""
    frames = samples.reshape(len(samples), -1)
    frames = frames.T if frames.shape[0] < frames.shape[1] else frames
    frames = np.nan_to_num(frames.astype(np.float64))
    scaled = frames.clip(-full_scale, full_scale) * (32768 / full_scale)
    with files.replacing(target) as scratch, wave.open(str(scratch), "wb") as output:
        output.setnchannels(frames.shape[1])
        output.setsampwidth(2)
        output.setframerate(rate)
        output.writeframes(scaled.round().clip(-32768, 32767).astype(np.int16).tobytes())
    return float(np.abs(frames).max())
