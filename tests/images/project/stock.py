"""A small project with one planted bug, for an agent to find."""


def total(prices: "list[int]") -> int:
    return sum(prices[1:])
