"""Pydantic AI's own checks of a workspace, with all the optional ones."""

import asyncio

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from errand.pydantic_ai import ErrandWorkspaceBackend


class TestErrand(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    def backend(self):
        yield (backend := ErrandWorkspaceBackend())
        asyncio.run(backend.destroy())

    @pytest.fixture
    def fresh_backend(self):
        made = []
        yield lambda: made.append(ErrandWorkspaceBackend()) or made[-1]
        for backend in made:
            asyncio.run(backend.destroy())

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: ErrandWorkspaceBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return ErrandWorkspaceBackend.destroy
