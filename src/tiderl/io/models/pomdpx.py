"""Read POMDPX, the factored XML format."""

import math
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from tiderl._base import limits
from tiderl._base.errors import InputError, describe_unknown_name, format_names, quote_name, require_number
from tiderl.core.model.model import Model
from tiderl.core.model.validation import require_size
from tiderl.io.models.factored import Factor, FactoredModel, FactoredVariables, flatten_model
from tiderl.io.models.tokens import NameSet, parse_count, parse_number, resolve_discount
from tiderl.io.models.wildcard_array import ANY, WildcardArray, encode_diagonal

_MAX_PARENTS = 60
_PREFIXES = {"StateVar": "s", "ActionVar": "a", "ObsVar": "o"}


def read_pomdpx(content: bytes, discount: float | None) -> Model:
    """The flat model of a POMDPX file. `discount`, if given, overrides the file's."""
    document = _PomdpxParser(content)
    try:
        stated = document.parse_discount()
        factored = document.parse_model()
    except InputError as error:
        raise InputError(f"line {document.lines[document.current]}: {error}") from None
    return flatten_model(factored, resolve_discount(stated, discount))


class _PomdpxParser:
    """`current` is the element being read, whose line an error message names."""

    def __init__(self, content: bytes) -> None:
        self.lines: dict[Element, int] = {}
        parser = XMLParser(
            target=TreeBuilder(element_factory=lambda tag, values: self._create_element(tag, values, parser))
        )
        expat = parser.parser
        try:
            parser.feed(content)
            self.root = parser.close()
        except DefusedXmlException:
            raise InputError(f"line {expat.CurrentLineNumber}: XML entities are not allowed.") from None
        except (ParseError, LookupError, ValueError) as error:
            raise InputError(f"line {expat.CurrentLineNumber}: this is not valid XML: {error}.") from None
        self.current = self.root
        self.values: dict[str, NameSet] = {}

    def _create_element(self, tag: str, attributes: dict[str, str], parser: Any) -> Element:
        element = Element(tag.rpartition("}")[2], attributes)
        self.lines[element] = parser.parser.CurrentLineNumber
        return element

    def parse_discount(self) -> float | None:
        if self.root.find("Discount") is None:
            return None
        stated = parse_number(" ".join(self._get_tokens(self.root, "Discount")))
        require_number("discount", stated, 0, 1)
        return stated

    def parse_model(self) -> FactoredModel:
        variables = self._parse_variables()
        given = variables.before + variables.actions
        # Files differ on which of a state variable's two names they use for the start.
        aliases = dict(zip(variables.after, variables.before, strict=True))
        start = self._parse_distributions("InitialStateBelief", variables.before, [], aliases)
        step = self._parse_distributions("StateTransitionFunction", variables.after, given, {})
        if variables.observations:
            step += self._parse_distributions("ObsFunction", variables.observations, given + variables.after, {})
        rewards = [
            self._parse_factor(part, "", {}) for part in self._get_child(self.root, "RewardFunction").findall("Func")
        ]
        return FactoredModel(variables, start, step, rewards)

    def _get_child(self, parent: Element, tag: str) -> Element:
        self.current = parent
        found = parent.findall(tag)
        if len(found) != 1:
            raise InputError(f"<{parent.tag}> needs one <{tag}>, but has {len(found)}.")
        self.current = found[0]
        return found[0]

    def _get_tokens(self, parent: Element, tag: str) -> list[str]:
        return (self._get_child(parent, tag).text or "").split()

    def _parse_variables(self) -> FactoredVariables:
        section = self._get_child(self.root, "Variable")
        states, actions, observations = (section.findall(tag) for tag in _PREFIXES)
        limits.require_within("variables", len(states + actions + observations), _MAX_PARENTS)
        for element in states + actions + observations:
            values = self._parse_values(element)
            self.current = element
            for key in ("vnamePrev", "vnameCurr") if element.tag == "StateVar" else ("vname",):
                name = element.get(key)
                if not name or name in self.values:
                    raise InputError(f"this variable needs a {key} that no other has.")
                self.values[name] = values
        visible = [element for element in states if element.get("fullyObs", "").lower() in ("true", "1")]
        variables = FactoredVariables(
            self.values,
            before=[element.attrib["vnamePrev"] for element in states],
            after=[element.attrib["vnameCurr"] for element in states],
            actions=[element.attrib["vname"] for element in actions],
            visible=[element.attrib["vnameCurr"] for element in visible],
            observations=[element.attrib["vname"] for element in observations],
        )
        self.current = section
        require_size(
            *(variables.count_values(names) if names else 0 for names in (variables.before, variables.actions))
        )
        limits.require_within(
            "observations", variables.count_values(variables.visible + variables.observations), limits.STATES
        )
        return variables

    def _parse_values(self, variable: Element) -> NameSet:
        is_counted = variable.find("NumValues") is not None
        tokens = self._get_tokens(variable, "NumValues" if is_counted else "ValueEnum")
        values = parse_count(" ".join(tokens)) if is_counted else tokens
        if not values:
            raise InputError("a variable needs at least one value.")
        return NameSet("values", values, _PREFIXES[variable.tag])

    def _parse_distributions(
        self, tag: str, variables: list[str], given: list[str], aliases: dict[str, str]
    ) -> list[Factor]:
        """A section's conditional distribution for each of its variables, in topological order."""
        section = self._get_child(self.root, tag)
        factors = {}
        for element in section.findall("CondProb"):
            name = " ".join(self._get_tokens(element, "Var"))
            name = aliases.get(name, name)
            if name not in variables or name in factors:
                raise InputError(
                    f"<{tag}> needs one <CondProb> for each of {format_names(variables)}, and found {quote_name(name)}."
                )
            factors[name] = self._parse_factor(element, name, aliases)
        self.current = section
        if missing := [name for name in variables if name not in factors]:
            raise InputError(f"<{tag}> has no <CondProb> for {format_names(missing)}.")
        ordered: dict[str, Factor] = {}
        while factors:
            ready = [name for name, factor in factors.items() if set(factor.parents) <= {*given, *ordered}]
            if not ready:
                raise InputError(f"the parents of {format_names(factors)} form a cycle, or come later in a step.")
            ordered[ready[0]] = factors.pop(ready[0])
        return list(ordered.values())

    def _parse_factor(self, element: Element, variable: str, aliases: dict[str, str]) -> Factor:
        """The distribution of `variable` or, if that is empty, a reward function."""
        parents = [aliases.get(name, name) for name in self._get_tokens(element, "Parent") if name != "null"]
        limits.require_within("parents", len(parents), _MAX_PARENTS)
        for name in parents:
            if name not in self.values:
                raise InputError(describe_unknown_name("variable", name, self.values))
        if len(set(parents)) < len(parents):
            raise InputError("a parent is listed twice.")
        parameter = self._get_child(element, "Parameter")
        if parameter.get("type", "TBL").strip().upper() != "TBL":
            raise InputError('decision diagrams (type="DD") are not supported. Write the parameter as a table (TBL).')
        shape = [self.values[name].size for name in parents] + [self.values[variable].size if variable else 1]
        factor = Factor(self.lines[element], variable, parents, WildcardArray(shape))
        for sequence, entry in enumerate(parameter.findall("Entry")):
            self._parse_entry(entry, factor, 2 * sequence)  # Odd numbers are for writes after a clear.
        return factor

    def _parse_entry(self, entry: Element, factor: Factor, sequence: int) -> None:
        cells = factor.cells
        is_distribution = bool(factor.variable)
        variables = factor.parents + [factor.variable] * is_distribution
        instance = self._get_tokens(entry, "Instance")
        if len(instance) != len(variables):
            raise InputError(f"the instance needs one value for each of {format_names(variables)}.")
        index: list[Any] = [*map(self._parse_index, variables, instance, strict=False), *[ANY] * (not is_distribution)]
        listed_axes = [axis for axis, token in enumerate(instance) if token == "-"]
        shape = [cells.shape[axis] for axis in listed_axes]
        tokens = self._get_tokens(entry, "ValueTable" if entry.find("ValueTable") is not None else "ProbTable")
        if is_distribution and tokens == ["uniform"]:
            cells.write(index, 1 / cells.shape[-1], sequence)
            return
        if is_distribution and tokens == ["identity"]:
            if len(shape) != 2 or shape[0] != shape[1] or instance[-1] != "-":
                raise InputError('"identity" needs a "-" for the variable, and one for a parent of the same size.')
            cells.write(index, 0.0, sequence)
            cells.write([*index[:-1], encode_diagonal(listed_axes[0])], 1.0, sequence + 1)
            return
        numbers = np.array([parse_number(token, is_distribution) for token in tokens])
        if len(numbers) != math.prod(shape):
            raise InputError(f"this entry needs {math.prod(shape):,} number(s), but has {len(numbers):,}.")
        if not listed_axes:
            cells.write(index, numbers[0], sequence)
            return
        cells.write(index, 0.0, sequence)
        for axis, column in zip(listed_axes, np.nonzero(numbers.reshape(shape)), strict=True):
            index[axis] = column
        cells.write_many(index, numbers[numbers != 0], sequence + 1)

    def _parse_index(self, variable: str, token: str) -> int:
        index = ANY if token in ("*", "-") else self.values[variable].find(token)
        if index is None:
            raise InputError(
                describe_unknown_name(
                    f"value of {quote_name(variable)} called", token, self.values[variable].list_suggestions()
                )
            )
        return index
