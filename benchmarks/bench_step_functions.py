"""`Model.from_function` against merely calling the step function on every state and action."""

import math
from typing import NamedTuple

from scipy.stats import poisson
from timing import print_comparison, print_comparison_header, time_once

import tiderl as td

DEMAND = poisson(5).pmf(range(30)).tolist()
CAPACITY = 120


class Stock(NamedTuple):
    on_hand: int
    in_transit: int


def list_inventory_outcomes(stock, order):
    for demand, probability in enumerate(DEMAND):
        left = max(stock.on_hand - demand, 0)
        yield probability, Stock(left + stock.in_transit, order), left + 4 * max(demand - stock.on_hand, 0)


def list_inventory_outcomes_by_formula(stock, order):
    for demand in range(30):
        left = max(stock.on_hand - demand, 0)
        probability = math.exp(-5) * 5**demand / math.factorial(demand)
        yield probability, Stock(left + stock.in_transit, order), left + 4 * max(demand - stock.on_hand, 0)


def list_inventory_outcomes_by_scipy(stock, order):
    for demand, probability in enumerate(poisson.pmf(range(30), 5)):
        left = max(stock.on_hand - demand, 0)
        yield probability, Stock(left + stock.in_transit, order), left + 4 * max(demand - stock.on_hand, 0)


def list_orders(stock):
    return range(23 - sum(stock))


def list_tandem_outcomes(lengths, speed):
    first, second = lengths
    cost = first + second + speed
    yield 0.3, (min(first + 1, CAPACITY), second), cost
    yield 0.3 + 0.1 * speed, ((first - 1, second + 1) if first and second < CAPACITY else lengths), cost
    yield 0.4 - 0.1 * speed, (first, max(second - 1, 0)), cost


def compare_with_calls(title, list_outcomes, start, list_actions):
    model = td.Model.from_function(list_outcomes, start, list_actions)

    def call_on_every_pair():
        for state in model.state_labels:
            for action in list_actions(state):
                for _ in list_outcomes(state, action):
                    pass

    def build_model():
        td.Model.from_function(list_outcomes, start, list_actions)

    # The runs alternate, so that a change in the machine's speed affects both alike.
    build_times, call_times = zip(
        *((time_once(build_model), time_once(call_on_every_pair)) for _ in range(9)), strict=True
    )
    count = len(model.table.target)
    print_comparison(title, min(build_times).divide_by(count), {"the calls alone": min(call_times) / count}, 1 / 1.5)


print_comparison_header("Time for each outcome")
compare_with_calls("Inventory, probabilities from SciPy", list_inventory_outcomes_by_scipy, Stock(0, 0), list_orders)
compare_with_calls("Inventory, probabilities by formula", list_inventory_outcomes_by_formula, Stock(0, 0), list_orders)
compare_with_calls("Inventory, probabilities from a list", list_inventory_outcomes, Stock(0, 0), list_orders)
compare_with_calls("Tandem queue, 6 outcomes for each state", list_tandem_outcomes, (0, 0), lambda _: (0, 1))
