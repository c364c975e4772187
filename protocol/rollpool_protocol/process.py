"""Settings that every process of a pool makes for itself."""

import contextlib
import resource

_ENOUGH_FILES = 1 << 20


def raise_file_limit() -> int:
    """Lift the soft limit on open files as far as is allowed, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and then refuses anything large.
    for wanted in (_ENOUGH_FILES if hard == resource.RLIM_INFINITY else hard, 10_240):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
