"""tests/behaviour/python.rs runs these files, and names the target in $ERRAND_CONFIG."""

import importlib.util
import os

import pytest

import errand

# The frameworks stay off the network, and out of the user's home.
os.environ.update(
    HARBOR_TELEMETRY="0",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    MSWEA_SILENT_STARTUP="1",
    MSWEA_GLOBAL_CONFIG_DIR=os.path.abspath("mini"),
    XDG_DATA_HOME=os.path.abspath("data"),
    XDG_CACHE_HOME=os.path.abspath("cache"),
)

if importlib.util.find_spec("anyio"):
    pytest_plugins = ["anyio.pytest_plugin"]


@pytest.fixture
def session():
    with errand.Session() as opened:
        yield opened


@pytest.fixture
def anyio_backend():
    return "asyncio"
