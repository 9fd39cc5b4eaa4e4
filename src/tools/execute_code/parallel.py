from concurrent.futures import ThreadPoolExecutor

from hermes_tools import terminal

for result in ThreadPoolExecutor().map(terminal, ["uname -s", "ls | wc -l"]):
    print(result["exit_code"], result["output"][-200:])
