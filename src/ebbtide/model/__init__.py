"""Immutable values that every other package speaks in, and the contracts of the adapters.

Times are seconds: `_at` and `since` name a moment on the controller's clock, `_s` a length.
"""
