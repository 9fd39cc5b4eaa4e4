"""What the resident layer saves, beside each backend's own way to run a command."""

from collections.abc import Iterator
from functools import partial

from measure import Row, Series, below, faster, run, say, spawn
from sites import Bench, Site, program, site
from workloads import Workloads

# One fewer than a script may make, and the first, which connects, counts too.
CALLS = 49


def container(sandbox: str) -> str:
    return run("docker", "ps", "--quiet", f"--filter=label=errand.sandbox={sandbox}").strip()


def native(place: Site, sandbox: str) -> Series:
    """`true`, run in the same sandbox by the backend's own client."""
    match place.settings["backend"]:
        case "docker":
            name, argv = "`docker exec`", [program("docker"), "exec", container(sandbox)]
        case "ssh":
            name, argv = "`ssh`, multiplexed", [f"{place.tools}/ssh", "127.0.0.1"]
            # The master ends with the server.
            argv[1:1] = ["-oControlMaster=auto", "-oControlPersist=60", f"-S{place.tools}/master"]
        case _:
            kubectl = [f"{place.tools}/kubectl", "-n", place.settings["kubernetes_namespace"]]
            pod = run(*kubectl, "get", "pods", "--output=name").strip()
            name, argv = "`kubectl exec`", [*kubectl, "exec", pod, "--"]
    sample = partial(spawn, [*argv, "true"], place.bench.env)
    return Series(name).fill(min(place.bench.rounds, 15), sample)


def measure(bench: Bench, backend: str) -> Iterator[Row]:
    say(f"The resident layer on {backend}")
    with site(bench, backend) as place, place.errand(sandbox := place.new_sandbox()) as agent:
        project = Workloads(agent)
        theirs = native(place, sandbox)
        if backend == "kubernetes":
            echo = Series("errand").fill(bench.rounds, project.echo)
            yield Row("`terminal`, `echo`", backend, echo, theirs, faster(echo, 20, theirs))
        calls = Series("errand", [took for _ in range(5) for took in project.calls(CALLS)])
        yield Row("a script's `read_file`", backend, calls, theirs, below(calls, 3, "ms"))
        jobs = Series("errand").fill(min(bench.rounds, 20), project.job)
        yield Row("a background job's start", backend, jobs, theirs, below(jobs, 10, "ms"))


def section(bench: Bench) -> list[Row]:
    chosen = [backend for backend in ("docker", "ssh", "kubernetes") if backend in bench.backends]
    return [row for backend in chosen for row in measure(bench, backend)]
