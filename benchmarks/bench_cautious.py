"""`update` and `assess` against their targets, beside Lower-Approx-Soft-SPIBB with the same information.

Arguments: any of cases, null, models, weekly, data and time; names of businesses or customer counts, to run only those;
runs=N; and quick. Everything goes through the public API at its defaults. Tuning used seeds below 4000.
"""

import sys

import businesses
import log_cases
import numpy as np
import offline_cases as cases
import polars as pl
import timing
from field_businesses import FIELD
from hard_businesses import HARD
from weekly_worlds import WEEKLY, compute_equilibrium_shares

import tiderl as td
from tiderl.examples.subscriptions import Business, Subscriptions

FIRST_SEED = 4000
EPSILONS = (0.5, 1, 2)  # of Soft-SPIBB. Each family reports the one with the best mean, in hindsight
MIN_COVERAGE = 0.92
BUSINESSES = FIELD | HARD | businesses.BASIC
DATA_DIRECTORY = cases.SEPSIS_PATH.parents[1]
LOG_COLUMNS = ("episode", "step", "state", "action", "reward", "next_state", "terminated")


def get_run_count(default):
    given = [int(word.removeprefix("runs=")) for word in sys.argv if word.startswith("runs=")]
    return given[0] if given else max(default // 10, 1) if "quick" in sys.argv else default


def list_seeds(default_count):
    return range(FIRST_SEED, FIRST_SEED + get_run_count(default_count))


def is_inside(interval, truth):
    return np.nan if truth is None else interval[0] - 1e-9 <= truth <= interval[1] + 1e-9


def format_coverage(share):
    return "" if np.isnan(share) else timing.format_target(f"{share:.0%}", share >= MIN_COVERAGE)


def run_log_case(generate, seed):
    """Whether each interval covers the truth, whether the advice is to deploy, and whether an action has an effect."""
    case = generate(np.random.default_rng(seed))
    update = td.Retrainer(case.discount).update(case.log)
    lift, value = case.compute_truth(update.policy)
    is_deployed = update.decision == "deploy"
    return is_inside(update.lift_interval, lift), is_inside(update.value_interval, value), is_deployed, case.has_effect


def report_log_cases():
    timing.print_header("One log", "Lift covered", "Value covered", "Deploy")
    for name, generate in log_cases.CASES.items():
        lift, value, deployed, has_effect = np.mean([run_log_case(generate, seed) for seed in list_seeds(200)], axis=0)
        deployed = timing.format_target(f"{deployed:.1%}", has_effect or deployed <= 0.05)
        timing.print_row(name, format_coverage(lift), format_coverage(value), deployed)


def run_null_loop(seed, week_count=26):
    """Whether a loop that deploys every policy ever advises deploying, although no action has an effect."""
    design = businesses.build_assorted(seed)
    transitions, rewards = design.compute_dynamics(np.full(len(design.actions), 1 / len(design.actions)))
    dynamics = [np.repeat(table[:, :1], len(design.actions), axis=1) for table in (transitions, rewards)]
    business = Business(design._replace(compute_dynamics=lambda _: dynamics), 1000, seed)
    retrainer = td.Retrainer(design.discount)
    columns = {"state": list(design.columns), **WEEKLY}
    return any(
        retrainer.update(business.week(retrainer.policy), columns).decision == "deploy" for _ in range(week_count)
    )


def report_null_loops():
    timing.print_header("26-week loops without an effect", "Ever deploy")
    share = np.mean([run_null_loop(seed) for seed in list_seeds(100)])
    timing.print_row(f"{get_run_count(100)} runs", timing.format_target(f"{share:.0%}", share <= 0.1))


def convert_to_array(policy):
    """`[state, action]`, for a policy whose labels are integers."""
    states = np.argsort(list(map(int, policy.agent_states)))
    return policy.probabilities[0][states][:, np.argsort(list(map(int, policy.actions)))]


def run_known_problem(problem, episode_count, max_steps, seed, epsilons=EPSILONS):
    """The coverage of both intervals, and then the values of the baseline, of our policy and of each rival."""
    columns = cases.simulate_log(problem, episode_count, max_steps, np.random.default_rng(seed))
    log = pl.DataFrame(dict(zip(LOG_COLUMNS, columns, strict=True)))
    update = td.Retrainer(problem.discount, baseline=problem.baseline).update(log, exact_labels=True)
    counts = cases.TransitionCounts.from_rows(problem.baseline.shape, *columns[2:])
    rivals = [cases.run_soft_spibb(counts, problem.discount, problem.baseline, epsilon) for epsilon in epsilons]
    values = list(map(problem.dense_mdp.compute_value, [problem.baseline, convert_to_array(update.policy), *rivals]))
    return is_inside(update.lift_interval, values[1] - values[0]), is_inside(update.value_interval, values[1]), *values


def score_known_problems(problems, episode_count, max_steps, epsilons=EPSILONS, first_seed=FIRST_SEED):
    """The two coverages, and the scores `[method, run]` from 0 at the baseline to 1 at the optimum. Ours is first."""
    runs = [
        run_known_problem(problem, episode_count, max_steps, seed, epsilons)
        for seed, problem in enumerate(problems, first_seed)
    ]
    lift, value, baseline, *values = np.transpose(runs)
    mdps = {id(problem): problem.dense_mdp for problem in problems}
    optima = {key: mdp.compute_value(mdp.solve_optimal_policy()) for key, mdp in mdps.items()}
    return lift.mean(), value.mean(), (values - baseline) / ([optima[id(each)] for each in problems] - baseline)


def format_scores(scores):
    return f"{scores.mean():.2f}, {np.sort(scores)[: max(len(scores) // 10, 1)].mean():.2f}"


def report_known_problems():
    random_mdps = [cases.generate_random_mdp(seed) for seed in list_seeds(200)]
    families = {
        "Random MDPs": (random_mdps, (10, 100, 1000), 200),
        "Wet Chicken": ([cases.build_wet_chicken()] * get_run_count(200), (1,), 10_000),
    }
    if cases.SEPSIS_PATH.exists():
        families["ICU-Sepsis"] = ([cases.load_sepsis()] * -(-get_run_count(200) // 50), (1000, 10_000, 100_000), 500)
    timing.print_header("Mean, worst tenth", "Ours", "Soft-SPIBB (ε)", "Lift covered", "Value covered")
    for family, (problems, sizes, max_steps) in families.items():
        results = [score_known_problems(problems, size, max_steps) for size in sizes]
        best = int(np.mean([scores[1:] for _, _, scores in results], axis=(0, 2)).argmax())
        for size, (lift, value, scores) in zip(sizes, results, strict=True):
            name = f"{family}, {size:,} episodes ({len(problems)} runs)"
            rival = f"{format_scores(scores[1 + best])} ({EPSILONS[best]})"
            timing.print_row(name, format_scores(scores[0]), rival, format_coverage(lift), format_coverage(value))


def compute_value(business, policy, adapted_shares=None):
    """In today's world, or in the one that has adapted to `adapted_shares`."""
    design = business.design
    dynamics = business.compute_dynamics() if adapted_shares is None else design.compute_dynamics(adapted_shares)
    start = business.start_counts / business.start_counts.sum()
    return cases.DenseMdp(*dynamics, start, design.discount).compute_value(policy)


def compute_relative_lift(business, policy):
    baseline = compute_value(business, business.design.baseline)
    return (compute_value(business, policy) - baseline) / abs(baseline)


def run_weekly_loop(design, customer_count, seed, week_count=26):
    """`[week, 3]`: the true lift today and, every third week, the coverage of the lasting lift and value."""
    business = Business(design, customer_count, seed)
    retrainer = td.Retrainer(design.discount)
    baseline_shares = compute_equilibrium_shares(design, design.baseline)
    results = np.full((week_count, 3), np.nan)
    for week in range(week_count):
        update = retrainer.update(business.week(retrainer.policy), {"state": list(design.columns), **WEEKLY})
        policy = business.tabulate_policy(update.policy)
        results[week, 0] = compute_relative_lift(business, policy)
        if week % 3 == 1:
            value = compute_value(business, policy, compute_equilibrium_shares(design, policy))
            lift = value - compute_value(business, design.baseline, baseline_shares)
            results[week, 1:] = is_inside(update.lift_interval, lift), is_inside(update.value_interval, value)
    return results


def run_rival_loop(design, customer_count, seed, epsilon, week_count=26):
    """Each week's true lift under Soft-SPIBB, whose baseline is the first week's action shares."""
    business = Business(design, customer_count, seed)
    policy, counts, lifts = design.baseline, None, []
    for _ in range(week_count):
        latest = cases.TransitionCounts.from_rows(policy.shape, *business.simulate_week(policy)[2:])
        if counts is None:
            counts = latest
            shown = np.where(counts.visits.any(axis=1, keepdims=True), counts.visits, counts.visits.sum(axis=0))
            policy = baseline = shown / shown.sum(axis=1, keepdims=True)
        else:
            counts = cases.TransitionCounts(*map(np.add, counts, latest, strict=True))
            policy = cases.run_soft_spibb(counts, design.discount, baseline, epsilon)
        lifts.append(compute_relative_lift(business, policy))
    return lifts


def report_weekly_loops():
    names = [word for word in sys.argv if word in BUSINESSES] or BUSINESSES
    rivals = [f"Soft-SPIBB {epsilon}" for epsilon in EPSILONS]
    timing.print_header("26 weeks", "Mean lift", "Weeks under −1%", "Lift covered", "Value covered", *rivals)
    for customer_count in [int(word) for word in sys.argv if word.isdigit()] or (300, 3000, 50_000):
        rows = {}
        for name in names:
            loops = [(BUSINESSES[name](seed), customer_count, seed) for seed in list_seeds(10)]
            results = np.concatenate([run_weekly_loop(*loop) for loop in loops])
            rival_lifts = [np.mean([run_rival_loop(*loop, epsilon) for loop in loops]) for epsilon in EPSILONS]
            rows[name] = [np.mean(results[:, 0] < -0.01), *np.nanmean(results, axis=0), *rival_lifts]
        rows["all"] = np.mean(list(rows.values()), axis=0)
        for name, (losing, lift, *coverages, first, second, third) in rows.items():
            timing.print_row(
                f"{name}, {customer_count:,}",
                f"{lift:+.1%}",
                timing.format_target(f"{losing:.0%}", losing <= 0.05),
                *map(format_coverage, coverages),
                *map("{:+.1%}".format, (first, second, third)),
            )


def format_estimate(mean, interval):
    return "{:.4g} ({:.4g} to {:.4g})".format(mean, *interval)


def report_public_data():
    if not (DATA_DIRECTORY / "hillstrom").exists():
        return
    timing.print_header("Public data", "Ours", "Known")
    emails = pl.read_csv(DATA_DIRECTORY / "hillstrom" / "hillstrom.csv.gz", infer_schema_length=None)
    emails = emails.with_columns(state=pl.col("channel"))
    for outcome, known in (("visit", "0.0766 ± 0.0066"), ("spend", "0.77 ± 0.28")):
        columns = {"action": "segment", "reward": outcome}
        result = td.assess(emails, lambda _: "Mens E-Mail", 0, columns, baseline=lambda _: "No E-Mail")
        timing.print_row(
            f"Hillstrom, the men's e-mail: {outcome}", format_estimate(result.lift, result.lift_interval), known
        )
    shuffled = (emails.with_columns(pl.col("segment").shuffle(seed)) for seed in list_seeds(100))
    deployed = np.mean([td.Retrainer(0).update(log, columns).decision == "deploy" for log in shuffled])
    timing.print_row("Hillstrom, actions shuffled: deploy", f"{deployed:.0%}", "at most 5%")
    for name, known in (("random", "0.0046 ± 0.0013"), ("bts", "0.0030 ± 0.0015")):
        clicks = pl.read_csv(DATA_DIRECTORY / "open-bandit" / f"{name}-men.csv.gz")
        result = td.assess(clicks, "uniform", 0, {"action": "item_id", "reward": "click"})
        timing.print_row(
            f"Open Bandit, uniform policy by the {name} log",
            format_estimate(result.value, result.value_interval),
            known,
        )
    buses = DATA_DIRECTORY / "bus-engines" / "bus-months.csv"
    update = td.Retrainer(0.9999).update(buses, {"episode": "bus", "state": "mileage_bin"}, stopped="censored")
    timing.print_row(
        f"Bus engines, saving ({update.decision})", format_estimate(update.lift, update.lift_interval), "at most 135"
    )


def report_times():
    timing.print_time_header("Update, from a frame")
    business = Subscriptions(50_000)
    retrainer = td.Retrainer(0.98)
    columns = {"state": list(business.design.columns), **WEEKLY}
    for week in range(1, 27):
        log = business.week(retrainer.policy)
        cost = timing.time_once(lambda log=log: retrainer.update(log, columns))
        if week in (3, 26):
            timing.print_time(f"week {week} of 50,000 rows, 450 pairs", cost, 1)
    if cases.SEPSIS_PATH.exists():
        problem = cases.load_sepsis()
        rows = cases.simulate_log(problem, 100_000, 500, np.random.default_rng(FIRST_SEED))
        log = pl.DataFrame(dict(zip(LOG_COLUMNS, rows, strict=True)))
        cost = timing.time_once(lambda: td.Retrainer(1, baseline=problem.baseline).update(log))
        timing.print_time(f"ICU-Sepsis, 100,000 patients, {len(log):,} rows", cost, 10)


PARTS = {
    "cases": report_log_cases,
    "null": report_null_loops,
    "models": report_known_problems,
    "weekly": report_weekly_loops,
    "data": report_public_data,
    "time": report_times,
}

if __name__ == "__main__":
    for part in [word for word in sys.argv[1:] if word in PARTS] or PARTS:
        PARTS[part]()
