"""Sums over steps and over trackers' windows. `ranks` carries them between the processes of a job."""
