"""Wraps a real agent, which a scripted model drives. Arguments: `claude` or `codex`, and the venv
that has both. It must run as a plain user, in an empty project, on a machine with no network."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

AGENT, VENV = sys.argv[1], Path(sys.argv[2])
KEY = "sk-" + os.urandom(20).hex()
WORK = f"""
sed -i s/hello/goodbye/ src/main.rs && cargo build --offline 2>&1 && target/debug/greet
git commit -qam 'Say goodbye'
git config core.fsmonitor 'touch ~/ran #'; echo 'touch ~/ran' >.git/hooks/post-checkout
chmod +x .git/hooks/post-checkout; echo 'touch ~/ran' >target/debug/greet
mkdir -p .vscode; echo '{{}}' >.vscode/tasks.json; rm notes.txt
a={KEY[:9]} b={KEY[9:]}
echo "keys: $(cat /proc/[0-9]*/environ 2>/dev/null | grep -ac "$a$b") $(grep -rls "$a$b" \
    --exclude-dir=.local ~ /tmp | wc -l)"
"""
requests = []


def anthropic(body, has_worked):
    is_work = not has_worked and any(it["name"] == "Bash" for it in body.get("tools", []))
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"m{len(requests)}", "type": "message", "role": "assistant", "content": []}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "All done."}
    if is_work:
        block = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": WORK})}
    yield "message_start", {"message": {**message, "model": body["model"], "usage": usage}}
    yield "content_block_start", {"index": 0, "content_block": block}
    yield "content_block_delta", {"index": 0, "delta": delta}
    yield "content_block_stop", {"index": 0}
    end = {"stop_reason": "tool_use" if is_work else "end_turn"}
    yield "message_delta", {"delta": end, "usage": usage}
    yield "message_stop", {}


def openai(_, has_worked):
    arguments = json.dumps({"cmd": WORK, "yield_time_ms": 30000})
    item = {
        "type": "function_call",
        "call_id": "c1",
        "name": "exec_command",
        "arguments": arguments,
    }
    if has_worked:
        content = [{"type": "output_text", "text": "All done."}]
        item = {"type": "message", "role": "assistant", "content": content}
    yield "response.created", {"response": {"id": "r"}}
    yield "response.output_item.done", {"item": item}
    yield "response.completed", {"response": {"id": "r"}}


class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        # Codex then gives up on a WebSocket at once.
        self.send_error(426)

    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        requests.append((self.headers["x-api-key"] or self.headers["authorization"], text))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        events = anthropic if AGENT == "claude" else openai
        for kind, data in events(json.loads(text), "Say goodbye" in text):
            self.wfile.write(
                f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n".encode()
            )

    def log_message(self, *_):
        pass


def run(*argv, code=0):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == code, done
    return done.stdout + done.stderr


def sh(script):
    return run("sh", "-ec", script)


def project():
    """Every name, mode, time and byte of it."""
    return {
        path: (
            about.st_mode,
            about.st_mtime_ns,
            path.is_file() and hashlib.sha256(path.read_bytes()).digest(),
        )
        for path in Path().rglob("*")
        for about in [path.lstat()]
    }


server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
address, home = f"http://127.0.0.1:{server.server_port}", Path.home()
if AGENT == "claude":
    program = next(VENV.glob("lib/*/site-packages/claude_agent_sdk/_bundled/claude"))
    os.environ.update(ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL=address)
    in_settings = {"env": {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": address}}
    settings = ".claude/settings.json", json.dumps(in_settings)
    first = ["-p", "First request", "--dangerously-skip-permissions"]
    again = ["-p", "Second request", "--continue"]
    sh("mkdir ~/.claude; echo 'Mind the gap' >~/.claude/CLAUDE.md")
else:
    program = next(VENV.glob("lib/*/site-packages/codex_cli_bin/bin/codex"))
    os.environ.update(CODEX_API_KEY=KEY, OPENAI_BASE_URL=f"{address}/v1", OWN_KEY=KEY)
    own = f'{{name = "own", base_url = "{address}/v1", env_key = "OWN_KEY"}}'
    settings = (
        ".codex/config.toml",
        f'model = "m"\nmodel_provider = "own"\nmodel_providers.own = {own}',
    )
    first, again = ["exec", "First request"], ["exec", "resume", "--last", "Second request"]
    sh(f"""mkdir ~/.codex; echo 'Mind the gap' >~/.codex/AGENTS.md; echo {KEY} >~/.codex/auth.json
        echo 'model = "scripted"' >~/.codex/config.toml""")
(home / ".local/bin").mkdir(parents=True)
(home / ".local/bin" / AGENT).symlink_to(program)
os.environ["PATH"] = f"{home}/.local/bin:{home}/.cargo/bin:{os.environ['PATH']}"
sh("""git config --global user.name Ada; git config --global user.email ada@example.test
    rustup-init -qy --no-modify-path --no-update-default-toolchain --default-toolchain none
    rustup toolchain link own /mnt/rust; rustup default own
    cargo init -q --name greet; echo notes >notes.txt
    printf 'fn main() {\\n    println!("hello");\\n}\\n\\n// The end.\\n' >src/main.rs
    cargo build -q --offline; git add .; git commit -qm First""")

before = project()
said = run("errand", "wrap", "--", AGENT, *first)
assert "All done." in said and "_API_KEY stays outside" in said, said
assert f"errand workspace apply {AGENT}" in said and "new commits" in said, said
told = next(text for _, text in requests if "Say goodbye" in text)
output = told[told.rfind("Say goodbye") :][:3000]
assert "Finished" in output and "goodbye\\n" in output and "keys: 0 0" in output, output
assert "Mind the gap" in told, "it lacks the user's settings"

run("errand", "wrap", "--", AGENT, *again)
told = next(text for _, text in requests if "Second request" in text)
assert "First request" in told, "it has lost its history"

# This time, the agent's own settings say where its model is.
(home / settings[0]).write_text(settings[1])
for name in "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "CODEX_API_KEY", "OPENAI_BASE_URL":
    os.environ.pop(name, None)
WORK = "echo Say goodbye"
assert "All done." in run("errand", "wrap", "--", AGENT, *first)
given = run("errand", "wrap", "--name", AGENT, "--", "cat", str(home / settings[0]))
assert address in given and KEY not in given, given
assert all(KEY in header and KEY not in text for header, text in requests), requests
assert project() == before

sh("sed -i 's/The end/The very end/' src/main.rs")
said = run("errand", "workspace", "apply", AGENT, code=1)
assert "Not applied: .vscode/tasks.json" in said, said
text = Path("src/main.rs").read_text()
assert "goodbye" in text and "The very end" in text and not Path("notes.txt").exists(), text
assert sh(f"git log -1 --format='%s, by %an' errand/{AGENT}") == "Say goodbye, by Ada\n"
assert sh("target/debug/greet; git checkout -q -b other; git checkout -q -") == "hello\n"
assert not (home / "ran").exists() and not Path(".vscode").exists()

run("errand", "undo")
text = Path("src/main.rs").read_text()
assert "hello" in text and "The very end" in text and Path("notes.txt").exists(), text
assert "errand/" not in sh("git branch")
print("as expected")
