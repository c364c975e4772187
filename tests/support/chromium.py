"""Debian's Chromium, or the one that CHROMIUM names, driven by Playwright."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

_INSTALLED = str(Path(__file__).resolve().parents[2] / ".tools" / "browser")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-pings"]


@contextmanager
def chromium():
    if _INSTALLED not in sys.path:
        sys.path.append(_INSTALLED)
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "Chromium is missing. Run .ci/install-browser, or set CHROMIUM."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()
