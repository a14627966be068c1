import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.controller import MODEL, PROJECT, Controller, unavailable  # noqa: E402
from tests.support.preloaded import Preloaded  # noqa: E402
from tests.support.rendering import Renderer  # noqa: E402

# The tests start inferfleet some hundred times, and it need not be compiled for each.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A service on this machine must not get into the crontab, or the systemd, of whoever runs them.
os.environ["PATH"] = f"{PROJECT / 'tests/support/no_cron'}:{os.environ['PATH']}"
os.environ["LOGNAME"] = "tests"
Controller.preloaded = None if os.environ.get("NO_PRELOAD") else Preloaded()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_model():
    """The folder of a real chat model, which also shows that this machine can download."""
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        unavailable(f"cannot download {MODEL}: {error}")


@pytest.fixture
def render(tmp_path):
    return Renderer(tmp_path)
