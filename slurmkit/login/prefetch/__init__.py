"""Fetch models and datasets on the login side, and prove that they load with no network. Private."""

from slurmkit.login.prefetch.api import prefetch, prefetch_for_job

__all__ = ["prefetch", "prefetch_for_job"]
