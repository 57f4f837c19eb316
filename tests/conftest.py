import gc
import os

import pytest

from ocannlc import reuse


@pytest.fixture(autouse=True, scope="session")
def own_settings(tmp_path_factory):
    """No test sees the developer's settings or cache."""
    for name in [name for name in os.environ if name.upper().startswith("OCANNLC_")]:
        del os.environ[name]
    os.environ["OCANNLC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    # Processes that share PoCL's cache can break each other's builds.
    os.environ["POCL_CACHE_DIR"] = str(tmp_path_factory.mktemp("pocl"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def searching_every_time(request, monkeypatch):
    """A cached schedule would hide what a test has patched, and make two runs agree whatever the search does."""
    if "cached_schedules" not in request.keywords:
        monkeypatch.setattr(reuse, "schedule", lambda program, problem, settings, search: search())
        monkeypatch.setattr(reuse, "compiled_file", lambda path, options, settings, build: build()[0])


def pytest_collection_finish():
    """PyTorch and the other references leave a million objects, which every collection would walk again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every tool, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
