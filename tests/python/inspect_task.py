"""Twenty samples, in each of which a scripted model mends the project of the image `dev`."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

# It fails unless the sample starts with the bug, and with no other sample's file.
FIX = "! python -m unittest && [ $(ls sample-* | wc -l) = 1 ] && sed -i 's/\\[1:]//' stock.py"


def reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", "Done.")
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": FIX})
    # Otherwise the mock model downloads a tokenizer.
    output.usage = ModelUsage()
    return output


@scorer(metrics=[accuracy()])
def tests_pass():
    async def score(state, target):
        return Score(value=(await sandbox().exec(["python", "-m", "unittest"])).success)

    return score


@task
def mend():
    return Task(
        [Sample("Mend it.", files={f"sample-{n}": "here"}) for n in range(20)],
        solver=[use_tools(bash(timeout=120)), generate()],
        scorer=tests_pass(),
        sandbox="errand",
        model=get_model("mockllm/model", custom_outputs=reply),
    )
