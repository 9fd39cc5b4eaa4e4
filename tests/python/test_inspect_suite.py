"""Inspect's own checks of a sandbox."""

import asyncio
import os

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from errand.inspect_ai import ErrandSandbox

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def sandbox_env():
    environments = asyncio.run(ErrandSandbox.sample_init("checks", None, {}))
    yield environments["default"]
    asyncio.run(ErrandSandbox.sample_cleanup("checks", None, environments, False))


@pytest.fixture(autouse=True)
def settled_disk(request):
    """These checks give `adduser` ten seconds. It syncs its files, and so would wait for all that
    other tests have written."""
    if "_as_user" in request.node.name:
        os.sync()
