"""Inspect's own checks of a sandbox."""

import asyncio

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from errand.inspect_ai import ErrandSandbox

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def sandbox_env():
    environments = asyncio.run(ErrandSandbox.sample_init("checks", None, {}))
    yield environments["default"]
    asyncio.run(ErrandSandbox.sample_cleanup("checks", None, environments, False))
