import csv
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from tiderl._base.errors import InputError
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.io.gym.environment import to_gymnasium
from tiderl.io.models.formats import read_model, write_model
from tiderl.io.models.wildcard_array import ANY, IndexSample, WildcardArray, encode_diagonal, list_representative_rows
from tiderl.planning.mdp.optimum import compute_fully_observed_value

VERSION1 = Path(__file__).with_name("version1")  # Written by release 0.1.0.
VERSION2 = Path(__file__).with_name("version2")  # Written by release 0.2.0.
TIGER = """discount: 0.95
values: reward
states: left right
actions: listen L R
observations: growl-left growl-right
T: listen identity
T: L uniform
T: R : * reset
O: * uniform
O: listen
0.85 0.15
0.15 0.85
R: * : * : * : * 10
R: listen : * : * : * -1
R: L : left : * : * -100
R: R : right : * : * -100
"""
HEAD = "discount: 0.9\nstates: a b c\nactions: 1\n"
TABLE = """State,Action,Next state,Probability,Cost,Done,Start
new,run,new,0.75,1,FALSE,1
new,run,worn,0.25,1,FALSE,
worn,sell,sold,1,-2,TRUE,
"""


def format_factor(tag, variable, parents, *entries):
    kind = "ValueTable" if tag == "Func" else "ProbTable"
    rows = "".join(
        f"<Entry><Instance>{instance}</Instance> <{kind}>{values}</{kind}></Entry>\n" for instance, values in entries
    )
    head = f"<Var>{variable}</Var> <Parent>{parents}</Parent>"
    return f'<{tag}> {head} <Parameter type="TBL">\n{rows}</Parameter></{tag}>\n'


FACTORED = f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<pomdpx> <Discount>0.5</Discount> <Variable>
<StateVar vnamePrev="x0" vnameCurr="x1" fullyObs="true"><ValueEnum>café bar</ValueEnum></StateVar>
<StateVar vnamePrev="y0" vnameCurr="y1"><NumValues>2</NumValues></StateVar>
<ObsVar vname="o"><NumValues>2</NumValues></ObsVar>
<ActionVar vname="a"><ValueEnum>stay go</ValueEnum></ActionVar> </Variable>
<InitialStateBelief>
{format_factor("CondProb", "x0", "null", ("-", "1 0"))}{format_factor("CondProb", "y0", "null", ("-", "uniform"))}
</InitialStateBelief> <StateTransitionFunction>
{format_factor("CondProb", "y1", "x1", ("- -", "identity"))}
{format_factor("CondProb", "x1", "a x0", ("* - -", "identity"), ("go * -", "0 1"))}
</StateTransitionFunction> <ObsFunction>
{format_factor("CondProb", "o", "y1", ("- -", "0.75 0.25 0 1"))}
</ObsFunction> <RewardFunction>
{format_factor("Func", "r", "a", ("-", "1 2"))}{format_factor("Func", "q", "x0", ("bar", "10"))}
</RewardFunction></pomdpx>
"""


@pytest.fixture(scope="module")
def parse_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")

    def parse_text(text, name="model.pomdp", encoding="utf-8", **options):
        (directory / name).write_bytes(text.encode(encoding))
        return read_model(directory / name, **options)

    return parse_text


def list_outcomes(model):
    table, (state, action) = model.table, np.divmod(model.table.rows, len(model.actions))
    columns = zip(state, action, table.target, table.observation, table.ends, table.reward, table.weight, strict=True)
    return sorted(
        (model.states[s], model.actions[a], model.states[t], model.observations[o], *rest)
        for s, a, t, o, *rest in columns
    )


def assert_same(first, second):
    assert [row[:-1] for row in list_outcomes(first)] == [row[:-1] for row in list_outcomes(second)]
    assert [row[-1] for row in list_outcomes(first)] == pytest.approx(
        [row[-1] for row in list_outcomes(second)], abs=1e-15
    )
    assert (first.states, first.discount, first.costs) == (second.states, second.discount, second.costs)
    assert first.start == pytest.approx(second.start, abs=1e-15)
    assert (first.fully_observed, first.spaces.observes_first) == (second.fully_observed, second.spaces.observes_first)


def test_public_files_have_their_expected_sizes_and_values(shared_models):
    with (shared_models / "EXPECTED.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if "INVALID" not in row["syntax"]]
    for row in rows:
        if int(row["states"]) > 100_000:  # the benchmark reads this one
            continue
        model = read_model(shared_models / row["file"], 0.95 if row["discount"] in ("missing", "1", "1.0") else None)
        assert (len(model.states), len(model.actions)) == (int(row["states"]), int(row["actions"])), row["file"]
        for key, measure in (
            ("transition_nonzeros", lambda model: model.transitions.nnz),
            ("reward_sum", lambda model: model.rewards.sum()),
            ("uniform_value", evaluate_policy),
            ("fully_observed_value", compute_fully_observed_value),
        ):
            if row[key]:
                assert measure(model) == pytest.approx(float(row[key]), rel=1e-6, abs=1e-7), (row["file"], key)


def test_the_invalid_public_file_is_refused(shared_models):
    with pytest.raises(InputError, match=r'line \d+: the observations of .* in state "TERM" sum to 2'):
        read_model(shared_models / "lamb_paint.POMDP")


@pytest.mark.parametrize("name", ["Tiger", "Hallway"])
def test_both_formats_give_the_same_values(shared_models, name):
    flat, factored = (read_model(shared_models / f"sarsop_{name}.{suffix}") for suffix in ("pomdp", "pomdpx"))
    policy = np.random.default_rng(0).dirichlet(np.ones(len(flat.actions)), len(flat.observations) + 1)
    assert evaluate_policy(factored, policy) == pytest.approx(evaluate_policy(flat, policy), rel=1e-5)
    assert compute_fully_observed_value(factored) == pytest.approx(compute_fully_observed_value(flat), rel=1e-5)


def test_names_indices_and_layout_do_not_matter(parse_text):
    tiger = parse_text(TIGER)
    assert (evaluate_policy(tiger), compute_fully_observed_value(tiger)) == pytest.approx((-1820 / 3, 200))
    mixed = TIGER.replace(": listen", ": 0").replace(": right", ": 1").replace("T: listen", "T:0")
    mixed = mixed.replace("actions: 0", "actions: listen")
    for text in (mixed, TIGER.replace("\n", " "), "\ufeff" + TIGER.replace("\n", " # é: T\r\n").replace(": ", ":")):
        assert_same(parse_text(text), tiger)
    assert_same(parse_text("# é\n" + TIGER, encoding="latin-1"), tiger)
    numbered = re.sub(r"(?<=: )(listen|L|R|left|right)\b", lambda m: str(len(m[0]) == 5 or "LR".find(m[0]) + 1), TIGER)
    numbered = re.sub("actions:.*", "actions: 3", re.sub("states:.*", "states: 2", numbered.replace("True", "1")))
    assert parse_text(numbered).rewards.tolist() == tiger.rewards.tolist()


@pytest.mark.parametrize(
    ("line", "distribution"),
    [
        ("", [1 / 3] * 3),
        ("start: uniform", [1 / 3] * 3),
        ("start: .5 0 0.5", [0.5, 0, 0.5]),
        ("start: b", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: a c", [0.5, 0, 0.5]),
        ("start include: 0 b", [0.5, 0.5, 0]),
        ("start exclude: a", [0, 0.5, 0.5]),
    ],
)
def test_start_distributions_are_parsed(parse_text, line, distribution):
    model = parse_text(f"{HEAD}{line}\nT: 0 : * reset")
    assert model.start.tolist() == distribution
    assert model.transitions.toarray() == pytest.approx(np.array([distribution] * 3))


def test_the_last_write_wins_and_zero_is_a_write(parse_text):
    model = parse_text(
        HEAD + "T: 0:a:b 1\nT: * identity\nT: 0:b:b 0\nT: 0:b:c : 1\nR: 0:a:a 5\nR: *:*:* -.1\nR: 0:c 7 7 0"
    )
    assert model.transitions.toarray().tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert model.rewards.ravel().tolist() == [-0.1, -0.1, 0]
    assert model.fully_observed


def test_wildcards_are_not_expanded(parse_text):
    header = "discount: .5 states: 100000 actions: 2 observations: 100000"
    model = parse_text(f"{header} T: * uniform T: * identity O: *:*:* 0 O: *:*:7 1 R: *:*:*:* 1")
    assert len(model.table.target) == 200_000


def test_rewards_that_depend_on_the_outcome_stay_apart(parse_text):
    model = parse_text(
        "discount: .9 states: 2 actions: 1 observations: 2 T: 0 uniform O: 0 uniform R: 0:* -100 -20 100 -30"
    )
    assert model.rewards.ravel().tolist() == [-12.5, -12.5]
    env = to_gymnasium(model)
    env.reset(seed=0)
    assert {env.step(0)[1] for _ in range(100)} == {-100, -20, 100, -30}


def test_rounded_probabilities_are_renormalized(parse_text, tmp_path):
    model = parse_text("discount: .9 states: 12 actions: 1 T: 0 : * " + "0.083333 " * 12)
    write_model(model, tmp_path / "out.pomdp")
    assert read_model(tmp_path / "out.pomdp").transitions.toarray() == pytest.approx(
        np.full((12, 12), 1 / 12), abs=1e-15
    )


@pytest.mark.parametrize(("entry", "value"), [("", 0), ("R: *:*:* 1", 10)])
def test_constant_rewards_give_the_geometric_sum(parse_text, entry, value):
    assert compute_fully_observed_value(parse_text(f"{HEAD}T: 0 uniform {entry}")) == pytest.approx(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: .*empty"),
        (TIGER + "start: 0.0 0.0", "line 17: the start sums to 0"),
        (TIGER + "T: L : left : left 0.4", 'line 17: the transitions of action "L" from state "left" sum to 0.9'),
        (TIGER + "T: listn identity", 'line 17: .*Did you mean "listen"'),
        (TIGER + "T: L\n1 0\n0 one", 'line 19: expected a number, but found "one"'),
        (TIGER + "T: L\n1 0 0", "line 17: .*needs 4"),
        (TIGER + "T: L : 2 uniform", "line 17: there is no state 2"),
        (TIGER + "T: L : 0 -0.5 1.5", "line 17: -0.5 is not a probability"),
        (TIGER + "R: *:*:*:* nan", "line 17: expected a number"),
        (TIGER + "strat: left", 'line 17: .*Did you mean "start"'),
        (TIGER + "states: 2", "line 17: .*twice"),
        (HEAD + "T: 0 : a : a 1", 'ends without the transitions of action "0" from state "b"'),
        (TIGER.replace("discount: 0.95", ""), "--discount"),
        (FACTORED.replace("TBL", "DD").replace("é", "e"), r"line \d+: decision diagrams"),
        (FACTORED.replace("0.75", "0.5").replace("é", "e"), r'line \d+: .*"o" given "s0" sum to 0.75'),
    ],
    ids=lambda value: value[-20:],
)
def test_errors_name_the_line_and_the_cause(parse_text, text, message):
    with pytest.raises(InputError, match=message):
        parse_text(text)


def test_a_factored_model_is_flattened(parse_text):
    model = parse_text(FACTORED, encoding="latin-1", discount=0.25)
    assert (model.states, model.discount) == (("café,s0", "café,s1", "bar,s0", "bar,s1"), 0.25)
    assert model.observations == ("café,o0", "café,o1", "bar,o0", "bar,o1", "café,<start>", "bar,<start>")
    assert model.first_observation.tolist() == [4, 4, 5, 5]
    assert model.start.tolist() == [0.5, 0.5, 0, 0]
    assert model.rewards.tolist() == [[1, 2], [1, 2], [11, 12], [11, 12]]
    assert [row[1:4] + row[-1:] for row in list_outcomes(model) if row[0] == "café,s1"] == [
        ("go", "bar,s1", "bar,o1", 1),
        ("stay", "café,s0", "café,o0", 0.75),
        ("stay", "café,s0", "café,o1", 0.25),
    ]


@settings(max_examples=400)
@given(st.sampled_from([TIGER, FACTORED]), st.data())
def test_damaged_files_give_only_our_errors_with_a_line(parse_text, text, data):
    pieces = re.split(r"([\s<>\"]+)", text)
    words = [*dict.fromkeys(pieces), "", "-1", "1e999", "9" * 30, "0", "²", "\0", "start", "include", "OO:", "null"]
    for _ in range(data.draw(st.integers(1, 3))):
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(st.sampled_from(words))
    try:
        model = parse_text("".join(pieces), discount=0.5)
    except InputError as error:
        assert re.search(r"model.pomdp, line \d+: ", str(error))
    else:
        assert model.transitions.sum(axis=1) == pytest.approx(1)


def format_pomdpx(states, actions, distribution, emissions="identity"):
    """One state variable with one observation variable, both of `states` values."""
    return f"""<pomdpx> <Discount>0.5</Discount> <Variable>
<StateVar vnamePrev="x0" vnameCurr="x1"><NumValues>{states}</NumValues></StateVar>
<ObsVar vname="o"><NumValues>{states}</NumValues></ObsVar>
<ActionVar vname="a"><NumValues>{actions}</NumValues></ActionVar> </Variable>
<InitialStateBelief>{format_factor("CondProb", "x0", "null", ("-", "uniform"))}</InitialStateBelief>
<StateTransitionFunction>{format_factor("CondProb", "x1", "a x0", *distribution)}</StateTransitionFunction>
<ObsFunction>{format_factor("CondProb", "o", "x1", ("- -", emissions))}</ObsFunction> <RewardFunction/></pomdpx>"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak of memory is read as Linux gives it")
def test_huge_declared_sizes_are_rejected_before_allocation(tmp_path):
    variable = '<StateVar vnamePrev="p{0}" vnameCurr="c{0}"><NumValues>100</NumValues></StateVar>'
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))
    huge = "discount: 0.9\nstates: 5000000\nactions: 10\nobservations: 5000000\n"
    stay = ("* - -", "identity")
    texts = {
        "discount: 0.9\nstates: 1000000000000\nactions: 2": "above the limit",
        huge: "ends without the transitions",
        huge + "T: * uniform\nO: * identity": "above the limit",
        huge + "T: * : * reset\nO: * identity": "above the limit",
        huge + "".join(f"T: * : {state} : 0 1\n" for state in range(500)): 'from state "500"',
        huge + "T: * identity": "ends without the observations",
        huge + "T: * identity\nO: * uniform\nO: * : 0 : * 0\nO: * : 0 : 0 1": "above the limit",
        huge + "T: * identity\nO: * identity\nT: 9 : 4999999 : 0 0.5": 'from state "4999999" sum to 1.5',
        huge + "T: * identity\nO: * identity\nR: * : north : * : * 1": 'no state "north"',
        huge.replace("discount: 0.9", "") + "T: * identity\nO: * identity": "gives no discount",
        "discount: 0.9\nstates: 3000\nactions: 5\nobservations: 2\nT: * uniform\nO: * uniform": "90,000,000 outcomes",
        FACTORED.replace("<Variable>", "<Variable>" + "".join(map(variable.format, range(6)))): "above the limit",
        format_pomdpx(5_000_000, 10, [stay], "uniform"): "above the limit",
        format_pomdpx(5_000_000, 10, [stay, ("a9 * -", "uniform")]): "above the limit",
        format_pomdpx(5_000_000, 10, [stay, ("a9 s4999999 s0", "0.5")]): 'given "a9 s4999999" sum to 1.5',
        f'<!DOCTYPE pomdpx [<!ENTITY e0 "ha">{entities}]><pomdpx>&e9;</pomdpx>': "entities are not allowed",
    }
    for index, text in enumerate(texts):
        (tmp_path / f"{index:02}").write_text(text, encoding="latin-1")
    with (
        zipfile.ZipFile(VERSION1 / "machine.npz") as original,
        zipfile.ZipFile(tmp_path / "99", "w") as corrupted,
    ):
        for name in original.namelist():
            corrupted.writestr(name, original.read(name).replace(b"(5,), }       ", b"(40000000,), }"))
    script = """
import os, re
from tiderl.io.models.formats import InputError, read_model
for name in sorted(os.listdir()):
    try:
        print(read_model(name))
    except InputError as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    *messages, kilobytes = process.stdout.splitlines()
    for message, expected in zip(messages, [*texts.values(), "not a whole tiderl model"], strict=True):
        assert expected in message
    assert int(kilobytes) < 300_000


@settings(max_examples=150)
@given(st.data())
def test_wildcards_and_diagonals_agree_with_a_dense_array(data):
    shape = (2, 6, 6)
    cells = WildcardArray(shape)
    dense = np.zeros(shape)
    for sequence in range(data.draw(st.integers(0, 6))):
        index = [data.draw(st.integers(ANY, min(size - 1, 2))) for size in shape]
        value = data.draw(st.sampled_from([0.0, 0.25, 1.0]))
        written = np.zeros(shape, bool)
        if data.draw(st.booleans()):
            written[tuple(slice(None) if i == ANY else i for i in index)] = True
        else:
            index[1:] = ANY, encode_diagonal(1)
            written[slice(None) if index[0] == ANY else index[0]] = np.eye(6, dtype=bool)
        cells.write(index, value, sequence)
        dense[written] = value
    cells.prepare_lookups(data.draw(st.sampled_from([0, 100])))
    distribution = cells.get_rows(np.divmod(np.arange(12), 6), 12)
    assert np.array_equal(
        csr_array((distribution.data, distribution.indices, distribution.indptr), (12, 6)).toarray(),
        dense.reshape(12, 6),
    )
    *parents, columns = (IndexSample.from_named(size, cells.named_indices) for size in shape)
    prefix, multiplicities = list_representative_rows(parents)
    sampled = cells.get_rows(prefix, len(multiplicities), columns)
    repeats = columns.select_members(sampled.indices).multiplicities
    assert sampled.sum_rows(sampled.data * repeats).tolist() == dense.sum(axis=-1)[tuple(prefix)].tolist()
    assert multiplicities @ sampled.sum_rows(repeats) == np.count_nonzero(dense)


@pytest.mark.parametrize("emissions", [1, 2])
def test_a_fully_observed_variable_is_seen_before_the_first_action(parse_text, emissions):
    coin = parse_text(
        f"""<pomdpx> <Discount>0.95</Discount> <Variable>
<StateVar vnamePrev="c0" vnameCurr="c1" fullyObs="true"><ValueEnum>heads tails</ValueEnum></StateVar>
<ObsVar vname="noise"><NumValues>{emissions}</NumValues></ObsVar>
<ActionVar vname="call"><ValueEnum>heads tails</ValueEnum></ActionVar> </Variable>
<InitialStateBelief>{format_factor("CondProb", "c0", "null", ("-", "uniform"))}</InitialStateBelief>
<StateTransitionFunction>{format_factor("CondProb", "c1", "c0", ("- -", "identity"))}</StateTransitionFunction>
<ObsFunction>{format_factor("CondProb", "noise", "null", ("-", "uniform"))}</ObsFunction>
<RewardFunction>{format_factor("Func", "r", "call c0", ("- -", "1 -19 -19 1"))}</RewardFunction></pomdpx>"""
    )
    matching_policy = [[name.startswith("heads"), name.startswith("tails")] for name in coin.observations]
    assert evaluate_policy(coin, matching_policy) == pytest.approx(20)
    assert coin.fully_observed == (emissions == 1)


def test_a_factored_model_of_many_batches_has_its_closed_form(parse_text):
    flips = [("* - -", "0.9 0.1 0.2 0.8"), ("a0 - -", "identity")]
    model = parse_text(format_pomdpx(2, 40_000, flips))
    assert np.array_equal(model.transitions.toarray()[[0, 1, 40_000, -1]], [[1, 0], [0.9, 0.1], [0, 1], [0.2, 0.8]])
    assert len(model.table.target) == 2 + 4 * 39_999


@st.composite
def draw_model(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    size, width, count = (draw(st.integers(1, 4)) for _ in range(3))
    labels = draw(st.sampled_from([["a", "b", "c", "d"], ["T", "1", "two words", "=1#:é"], ["1", "0", "'=x", 'a,"b']]))
    options = {
        "states": labels[:size],
        "actions": draw(st.sampled_from([width, labels[:width]])),
        "discount": rng.random(),
        "start": rng.dirichlet(np.ones(size)),
        "costs": draw(st.booleans()),
        "horizon": draw(st.sampled_from([None, 3])),
    }
    if draw(st.booleans()):
        emissions = draw(st.sampled_from([None, rng.dirichlet(np.ones(count), (width, size))]))
        transitions = rng.dirichlet(np.full(size, 0.3), (size, width))
        return Model.from_arrays(transitions, rng.normal(size=transitions.shape), emissions=emissions, **options)
    pairs = np.flatnonzero(
        (rng.random(size * width) < draw(st.sampled_from([0.5, 1]))) | (np.arange(size * width) % width == 0)
    )
    shape = (len(pairs), draw(st.integers(1, 3)))
    if draw(st.booleans()):
        options |= {"observation": rng.integers(count, size=shape), "observations": labels[:count]}
        options["first_observation"] = draw(st.sampled_from([None, rng.integers(count, size=size)]))
    return Model.from_outcomes(
        state=pairs[:, None] // width,
        action=pairs[:, None] % width,
        next_state=rng.integers(size, size=shape),
        probability=rng.dirichlet(np.ones(shape[1]), shape[0]),
        reward=rng.normal(size=shape) * 1e-7,
        ends=rng.random(shape) < draw(st.sampled_from([0, 0.3])),
        **options,
    )


@settings(max_examples=100)
@given(draw_model())
def test_any_model_survives_writing_and_reading(tmp_path_factory, parse_text, model):
    directory = tmp_path_factory.mktemp("written")
    model = model.with_parts(estimated=len(model.states) == 2)
    for name in ["m.pomdp", "m.npz", *["m.mdp"] * model.fully_observed]:
        write_model(model, directory / name)
        restored = read_model(directory / name)
        assert_same(restored, model)
        assert (restored.spaces, restored.horizon, restored.estimated) == (model.spaces, model.horizon, model.estimated)
        assert np.array_equal(restored.first_observation, model.first_observation)
    entries = re.sub("#.*", "", (directory / "m.pomdp").read_text(encoding="utf-8"))
    assert "OO:" not in entries
    without_comment = parse_text(entries)
    assert compute_fully_observed_value(without_comment) == pytest.approx(
        model.signed(compute_fully_observed_value(model.unlimited))
    )


@settings(max_examples=20)
@given(draw_model())
def test_any_model_survives_a_table(tmp_path_factory, model):
    path = tmp_path_factory.mktemp("written") / "m.csv"
    assert any("--horizon 3" in note for note in write_model(model, path)) == (model.horizon is not None)
    assert list_outcomes(read_model(path)) == list_outcomes(model)
    assert compute_fully_observed_value(read_model(path)) == pytest.approx(
        compute_fully_observed_value(model.unlimited)
    )


def test_an_edit_is_not_overridden_by_the_comment(parse_text, tmp_path):
    write_model(parse_text(TABLE, "t.csv", discount=0.5), tmp_path / "m.mdp")
    text = (tmp_path / "m.mdp").read_text()
    assert parse_text(text.replace("discount: 0.5", "discount: 0.25")).discount == 0.25
    with pytest.raises(InputError, match="has been edited"):
        parse_text(text + "R: * : * : * 3")
    write_model(parse_text(HEAD + "T: 0 identity"), tmp_path / "m.pomdp")
    with pytest.raises(InputError, match="has been edited"):
        parse_text((tmp_path / "m.pomdp").read_text().replace("states: a b c", "states: c b a"))


def test_what_cannot_be_written_leaves_the_file_alone(parse_text, tmp_path):
    (tmp_path / "m.mdp").write_text("earlier")
    with pytest.raises(InputError, match="hides its state"):
        write_model(parse_text(TIGER), tmp_path / "m.mdp")
    assert (tmp_path / "m.mdp").read_text() == "earlier"


def test_foreign_archives_are_refused(tmp_path):
    for arrays, message in (
        ({"P": np.eye(2)}, "no format_version"),
        ({"format_version": 3}, "Upgrade"),
        ({"format_version": [2, 2]}, "has 2 entries"),
        ({"format_version": 1, "header": np.array([{}], object)}, "not a whole tiderl model"),
    ):
        np.savez(tmp_path / "m.npz", **arrays)
        with pytest.raises(InputError, match=message):
            read_model(tmp_path / "m.npz")


def test_a_table_of_transitions_is_read_in_every_dialect(parse_text, tmp_path):
    model = parse_text(TABLE, "t.csv", discount=1)
    assert (model.states, model.actions) == (("new", "worn", "sold"), ("run", "sell"))
    assert compute_fully_observed_value(model) == pytest.approx(4 - 2)
    saved = "\ufeffMachines\r\n\r\n" + TABLE.replace(",", ";").replace("0.75", "0,75").replace("0.25", "25%")
    assert_same(parse_text(saved.replace("\r", "").replace("\n", "\r\n"), "t.csv", discount=1), model)
    assert_same(parse_text(TABLE.replace(",", "\t"), "t.tsv", discount=1), model)
    pl.read_csv(TABLE.encode()).write_parquet(tmp_path / "t.parquet")
    assert_same(read_model(tmp_path / "t.parquet", 1), model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "0.15", 'row 2: the transitions of action "run" from state "new" sum to 0.9'),
        ("TRUE", "FALSE", 'row 4: state "sold" has no allowed action'),
        ("worn,sell", "Worn,sell", 'row 4: nothing leads to the state "Worn"'),
        ("-2", "", "row 4: the cost is empty"),
        ("Probability", "Odds", 'no column "probability"'),
    ],
)
def test_errors_in_a_table_name_the_row(parse_text, old, new, message):
    with pytest.raises(InputError, match=message):
        parse_text(TABLE.replace(old, new), "t.csv", discount=0.9)


GOAL = """state,action,next_state,probability,reward,terminated
home,go,road,1,-1,0
road,go,goal,1,-1,1
goal,go,goal,1,{},1
"""


def test_a_terminal_states_reward_in_a_table_is_not_dropped_in_silence(parse_text):
    with pytest.raises(InputError, match='row 4: the reward "10" is never paid'):
        parse_text(GOAL.format(10), "t.csv", discount=0.9)
    for fill_value in (0, -1):
        assert parse_text(GOAL.format(fill_value), "t.csv", discount=0.9).states == ("home", "road", "goal")
    with_goal_start = "".join(map("{},{}\n".format, GOAL.format(10).splitlines(), ["start", 0, 0, 1], strict=False))
    assert evaluate_policy(parse_text(with_goal_start, "t.csv", discount=0.9)) == 10


@pytest.mark.parametrize("name", ["m.npz", "m.mdp"])
def test_a_stored_terminal_reward_follows_a_new_discount(tmp_path, name):
    write_model(Model.from_arrays([[[0, 1]], [[0, 1]]], [-1, 10], [1, 0], 0.9, terminal=[0, 1]), tmp_path / name)
    assert [evaluate_policy(read_model(tmp_path / name, discount)) for discount in (None, 0.5)] == pytest.approx([8, 4])


@pytest.mark.parametrize("name", ["machine.npz", "machine.mdp"])
def test_files_of_version_1_open_whole(name):
    model = read_model(VERSION1 / name)
    assert (model.states, model.actions) == (("new", "worn out", "sold"), ("run", "sell"))
    assert (model.costs, model.horizon, model.fully_observed) == (True, None, True)
    assert evaluate_policy(model) == pytest.approx((1 - 0.9 * 0.25 * 2) / (1 - 0.9 * 0.75))


@pytest.mark.parametrize("name", ["pump.npz", "pump.pomdp"])
def test_files_of_version_2_open_whole(name):
    model = read_model(VERSION2 / name)
    assert (model.states, model.actions) == (("(0, 0)", "(0, 1)", "sold"), ("run", "sell now"))
    assert (model.observations, model.first_observation) == (("quiet", "loud"), None)
    assert (model.costs, model.horizon, model.discount) == (True, 2, 0.9)
    assert model.state_labels == [(0, 0), (0, 1), "sold"]
    # Always running costs 1, then 1 or 2. Selling costs 1, and the sale's -10 is discounted once.
    assert evaluate_policy(model, lambda _: "run") == pytest.approx(1 + 0.9 * 1.25)
    assert evaluate_policy(read_model(VERSION2 / name, 0.5), lambda _: "sell now") == pytest.approx(1 - 0.5 * 10)


def test_a_probability_that_rounding_made_negative_is_zero(parse_text):
    tiny = 1 - 0.55 - 0.45
    rows = "".join(f"{s},go,{t},{p},0\n" for s in "abc" for t, p in zip("abc", (0.55, 0.45, tiny), strict=True))
    for model in (
        parse_text(f"{HEAD}T: 0 : * 0.55 0.45 {tiny}"),
        parse_text(f"state,action,next_state,probability,reward\n{rows}", "t.csv", discount=0.9),
        Model.from_arrays(np.tile([0.55, 0.45, tiny], (3, 1, 1)), [1, 0, 0]),
        Model.from_arrays(csr_array(np.tile([0.55, 0.45, tiny], (3, 1))), [1, 0, 0]),
    ):
        assert model.transitions.toarray().tolist() == [[0.55, 0.45, 0]] * 3


def test_costs_that_version_1_wrote_as_costs_keep_their_sign():
    model = read_model(VERSION1 / "plain.pomdp")
    assert (model.costs, model.states, model.rewards.tolist()) == (True, ("a b", "c"), [[1], [3]])


def test_a_start_that_is_added_to_an_mdp_file_counts(parse_text, tmp_path):
    warnings = write_model(parse_text(f"{HEAD}start: 0.25 0.75 0\nT: 0 identity"), tmp_path / "m.mdp")
    text = (tmp_path / "m.mdp").read_text()
    assert "start's probabilities" in warnings[0]
    assert parse_text(text).start.tolist() == [0.25, 0.75, 0]
    assert parse_text(text.replace("actions: 1", "actions: 1\nstart: c")).start.tolist() == [0, 0, 1]
