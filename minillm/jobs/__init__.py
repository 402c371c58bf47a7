"""Whole runs: building a model for some data, resuming it, saving it and asking it."""

from .job import Job
from .pairs import pairs_job
from .text import noise_job, text_job

__all__ = ["Job", "noise_job", "pairs_job", "text_job"]
