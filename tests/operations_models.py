"""Three problems of operations research, as step functions."""

import math
from typing import NamedTuple

import tiderl as td


class Stock(NamedTuple):
    on_hand: int
    in_transit: int


def make_inventory(max_position=18, **options):
    """Lost sales with lead time 2, Poisson(5) demand, holding cost 1 and penalty 4 (Zipkin, 2008)."""
    pmf = [math.exp(-5) * 5**demand / math.factorial(demand) for demand in range(35)]

    def list_outcomes(stock, order):
        for demand, probability in enumerate(pmf):
            left = max(stock.on_hand - demand, 0)
            yield probability, Stock(left + stock.in_transit, order), left + 4 * max(demand - stock.on_hand, 0)

    def list_orders(stock):
        return range(max_position - sum(stock) + 1)

    return td.Model.from_function(list_outcomes, Stock(0, 0), list_orders, costs=True, **options)


def make_queue(unit=1, **options):
    """Admission to a queue of capacity 20, in which a premium job pays 10 and a standard one 4."""

    def list_outcomes(length, admit):
        for probability, price, is_admitted in ((0.2, 10, admit != "none"), (0.35, 4, admit == "all")):
            joins = is_admitted and length < 20
            yield probability, length + joins, unit * price * joins
        yield 0.45, max(length - 1, 0), 0

    return td.Model.from_function(list_outcomes, 0, ["none", "premium", "all"], **options)


def make_inspection(horizon=20, **options):
    """A hidden crack grows to failure, which ends the episode. An inspection finds large cracks more often."""

    def list_outcomes(depth, action):
        cost = {"wait": 0, "inspect": 1, "repair": 20}[action]
        depth = 0 if action == "repair" else depth
        growth = 0.08 if depth == 0 else 0.4
        for probability, next_depth in ((1 - growth, depth), (growth, depth + 1)):
            if next_depth == 5:
                yield probability, "failed", cost + 500, True
            elif action == "inspect":
                detection = 1 - 0.98 * 0.4**next_depth
                yield probability * detection, next_depth, cost, False, "crack"
                yield probability * (1 - detection), next_depth, cost, False, "clear"
            else:
                yield td.Outcome(probability, next_depth, cost, observation="nothing")

    actions = ["wait", "inspect", "repair"]
    return td.Model.from_function(list_outcomes, 0, actions, costs=True, horizon=horizon, **options)
