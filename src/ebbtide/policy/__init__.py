"""Every decision, as pure functions: no I/O, no clock, no randomness."""

from ebbtide.policy.decision import decide, resume

__all__ = ["decide", "resume"]
