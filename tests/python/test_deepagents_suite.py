"""LangChain's own checks of a sandbox."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

import errand
from errand.deepagents import ErrandSandbox

pytestmark = pytest.mark.anyio


class TestErrand(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with errand.Session(overrides={"terminal.container_persistent": False}) as session:
            yield ErrandSandbox(session)
