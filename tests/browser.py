"""Headless Chromium, for the tests of generated HTML."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

# Sets the page title if it is inserted into HTML without escaping.
HTML_INJECTION = '<img src=x onerror="document.title=1">'


@contextmanager
def open_sandboxed_page(allowed_url_prefix):
    """Yield a Playwright page. The test fails on a script error or on a request outside `allowed_url_prefix`."""
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable_path:
        pytest.skip("needs Chromium")
    errors = []

    def filter_request(route):
        if route.request.url.startswith(allowed_url_prefix):
            route.continue_()
        else:
            errors.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=executable_path, args=arguments).new_page()
        page.route("**/*", filter_request)
        page.on("pageerror", errors.append)
        yield page
    assert not errors
