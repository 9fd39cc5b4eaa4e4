import inspect

import hermes_tools

for name in hermes_tools.__all__:
    parameters = inspect.signature(getattr(hermes_tools, name)).parameters.values()
    for position, parameter in enumerate(parameters, 1):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        print(f"hermes_tools.{name} #{position}: {parameter.name}{default}")
