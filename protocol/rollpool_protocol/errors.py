"""Exceptions for a pool or run that cannot go on. A failed rollout is a trace instead."""


class UsageError(ValueError):
    """A setting, name or file is wrong. The message gives the cause and the way out."""


class PoolError(RuntimeError):
    """The pool, or one run in it, cannot go on."""


class ProtocolError(Exception):
    """A peer sent something that no correct peer would."""
