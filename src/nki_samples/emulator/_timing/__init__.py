"""The timing model: a pass over a trace that says when each instruction runs. See docs/timing.md."""

from .schedule import Schedule, Span, schedule_cores

__all__ = ["Schedule", "Span", "schedule_cores"]
