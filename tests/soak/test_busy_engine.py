"""Real llama.cpp at three times its capacity, with some very long prompts."""

import pytest

from tests.support import hangs
from tests.support.controller import MODEL

pytestmark = pytest.mark.engine


def test_twenty_minutes_of_overload_cause_no_restart(local, real_model):
    real = {"engine": "llamacpp", "model": MODEL, "command": None, "files": None}
    workload = {"input_tokens": 64, "output_tokens": 32, "concurrency": 4}
    # Half the usual timeout, on one core.
    local.write(**real, args={"threads": 1, "ctx-size": 32768}, workload=workload, watchdog=60)
    local.serve()

    endings = hangs.overload_thrice(local, seconds=1200, long_words=6000, patience=180)

    print(endings)
    assert endings.keys() <= {"short", "long", "gave up"}
    assert endings["gave up"] > endings["short"] > 0
    assert hangs.deeds(local.root) == []
