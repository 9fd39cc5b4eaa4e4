"""Prints a line for each public name of the package, and for each of its arguments and fields."""

import inspect

import errand


def describe(name, value):
    print(name)
    if inspect.isfunction(value):
        for place, it in enumerate(inspect.signature(value).parameters.values()):
            where = "by name" if it.kind is it.KEYWORD_ONLY else f"#{place}"
            print(f"{name} {where}: {it.replace(annotation=it.empty)}")


for name in errand.__all__:
    describe(name, value := getattr(errand, name))
    if inspect.isclass(value):
        print(f"{name} is a {value.__base__.__name__}")
        for member in {*vars(value), *inspect.get_annotations(value)}:
            if member == "__init__" or not member.startswith("_"):
                describe(f"{name}.{member}", vars(value).get(member))
