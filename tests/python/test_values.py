"""A value crosses each of errand's boundaries unchanged, or is refused.

Values are compared by their JSON, which tells 1 from 1.0, and 0.0 from -0.0.
"""

import json
import math
import os
import random
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

import errand

EDGES = [
    sign * 2**power + step for sign in (1, -1) for power in (53, 63, 64) for step in (-1, 0, 1)
]
EDGES += [10**20, 2**70 + 1, 10**400, 1e20, -0.0, 5e-324, 1.7976931348623157e308, 0.1 + 0.2]
TEXTS = ["", "\0", '"\\', "é😀\u2028", "100000000000000000000", '\\" 100000000000000000000']


def any_value(chance, depth=0):
    kind = chance.randrange(7 if depth < 3 else 5)
    if kind == 0:
        return chance.choice([*EDGES, *TEXTS, None, True, False])
    if kind == 1:
        return chance.getrandbits(chance.randrange(1, 70)) * chance.choice([1, -1])
    if kind < 5:
        number = struct.unpack("d", chance.randbytes(8))[0] if kind == 2 else chance.random()
        return number if math.isfinite(number) else 0.5
    items = [any_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    return items if kind == 5 else {chance.choice(TEXTS): item for item in items}


CHANCE = random.Random(1)
# Each is in a list, since an argument that is None counts as absent.
VALUES = [[it] for it in EDGES + TEXTS + [any_value(CHANCE) for _ in range(200)]]
# The MCP library drops a message with a number past any float. That call fails at its timeout.
FOR_A_SERVER = [it for it in VALUES if str(10**400) not in json.dumps(it)]


def fits(value):
    if isinstance(value, (list, dict)):
        return all(map(fits, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or -(2**63) <= value < 2**64


def check(sent, arrived, error):
    if fits(sent):
        assert json.dumps(arrived) == json.dumps(sent), error
    else:
        assert arrived is None
        assert "64 bits" in error


def show(value: Any) -> str:
    """Says what arrived."""
    return json.dumps(value)


def make(literal: str) -> dict:
    """Returns the value of a JSON text."""
    return {"value": json.loads(literal)}


def shown(result):
    return json.loads(result.get("result", "null"))


@pytest.fixture
def session():
    server = {"command": sys.executable, "args": [str(Path(__file__).parent / "echo_server.py")]}
    settings = {"mcp_servers": {"server": server}, "code_execution.max_tool_calls": 1000}
    settings["code_execution.mcp_tools"] = ["server"]
    with errand.Session(tools=[show, make], overrides=settings) as opened:
        yield opened


def in_a_script(session, call, values=VALUES):
    """The results of `call` for each `value`. They travel in a file, past what is tested."""
    code = f"""
import json
from hermes_tools import *
results = [{call} for value in json.loads({json.dumps(values)!r})]
with open("results.json", "w") as file:
    json.dump(results, file)
"""
    result = session.call("execute_code", {"code": code})
    assert result["status"] == "success", result["output"]
    return zip(values, json.loads(session.read_bytes("results.json")), strict=True)


def test_to_and_from_a_python_tool(session):
    for value in VALUES:
        result = session.call("show", {"value": value})
        check(value, shown(result), result.get("error"))
        result = session.call("make", {"literal": json.dumps(value)})
        check(value, result.get("value"), result.get("error"))


def test_to_and_from_a_script(session):
    for value, result in in_a_script(session, "show(value)"):
        check(value, shown(result), result.get("error"))
    for value, result in in_a_script(session, "make(json.dumps(value))"):
        check(value, result.get("value"), result.get("error"))


@pytest.mark.parametrize(
    "arguments",
    ["value=value", "literal=json.dumps(value)", "literal=json.dumps(value), as_data=False"],
)
def test_to_and_from_an_mcp_server(session, arguments):
    for value, result in in_a_script(session, f"server.echo({arguments})", FOR_A_SERVER):
        check(value, (result.get("data") or {}).get("value"), result.get("error"))


def test_from_an_mcp_server_that_sends_no_text(session):
    call = "server.echo(literal=json.dumps(value), as_text=False)"
    results = list(in_a_script(session, call, FOR_A_SERVER))
    for value, result in results:
        assert "64 bits" in result.get("error", "") or json.dumps(result["data"]) == json.dumps(
            {"value": value}
        )
    assert sum("data" in result for _, result in results) > len(VALUES) / 2


def test_from_an_mcp_client_to_the_audit_log(tmp_path):
    def request(number, value):
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "0"},
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        params = {"name": "absent", "arguments": {"value": value}, "_meta": meta}
        return json.dumps(
            {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
        )

    log = tmp_path / "audit.jsonl"
    command = [os.environ["ERRAND_BINARY"], "--set", f"audit.path={log}", "mcp"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as mcp:
        for number, value in enumerate(VALUES):
            log.write_text("")
            print(request(number, value), file=mcp.stdin, flush=True)
            reply = json.loads(mcp.stdout.readline())
            logged = [json.loads(it)["arguments"]["value"] for it in log.read_bytes().splitlines()]
            check(value, next(iter(logged), None), reply.get("error", {}).get("message"))


def test_a_conversion_to_the_arguments_type_changes_no_number():
    def typed(whole: int = 0, real: float = 0, text: str = "") -> str:
        """Says what arrived."""
        return json.dumps([whole, real, text])

    with errand.Session(tools=[typed]) as session:
        result = session.call("typed", {"whole": 3.0, "real": 2**60 + 1, "text": 7})
        assert shown(result) == [3, 2**60 + 1, "7"]
        for arguments in (
            '{"whole": 1e20}',
            '{"whole": 9007199254740993.0}',
            '{"whole": "100000000000000000000"}',
            '{"text": 1.10}',
            '{"real": NaN}',
            '{"text": "\\ud800"}',
        ):
            assert session.call("typed", arguments)["error_kind"] == "invalid_argument"
