"""SARSOP's `.policy`: XML that lists vectors, each for one value of the fully observed variables."""

from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.exact.conversion import to_vector_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy
from tiderl.core.policy.vectors import VectorPolicy, find_visible_blocks
from tiderl.io.policies.numbers import format_vectors, get_file_vector_length, parse_index, parse_numbers


def format_sarsop(policy: Policy, model: Model) -> str:
    members = np.arange(len(model.states))[None] if model.table.ends.any() else find_visible_blocks(model)
    vectors = to_vector_policy(model, policy, members)
    sizes = f'vectorLength="{get_file_vector_length(model, members)}" numObsValue="{len(members)}"'
    entries = zip(vectors.action, vectors.block, format_vectors(vectors), strict=True)
    lines = [
        '<?xml version="1.0" encoding="ISO-8859-1"?>',
        '<Policy version="0.1" type="value">',
        f'<AlphaVector {sizes} numVectors="{len(vectors.action)}">',
        *(f'<Vector action="{action}" obsValue="{block}">{line} </Vector>' for action, block, line in entries),
        "</AlphaVector> </Policy>",
    ]
    return "\n".join(lines) + "\n"


def read_sarsop(content: bytes, model: Model) -> VectorPolicy:
    try:
        vector_list = ElementTree.fromstring(content).find("AlphaVector")
    except (ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise InputError(f"this is not valid XML: {error}.") from None
    if vector_list is None or not len(vector_list):
        raise InputError("it has no <AlphaVector> with vectors in it, so it is not a policy of SARSOP's.")
    block_count = parse_index("numObsValue", vector_list.get("numObsValue", "1"), limits.STATES)
    vector_length = parse_index("vectorLength", vector_list.get("vectorLength", ""), limits.STATES)
    members = np.arange(len(model.states))[None] if block_count == 1 else find_visible_blocks(model)
    if block_count != len(members) or vector_length not in (members.shape[1], get_file_vector_length(model, members)):
        raise InputError(
            f"it is for {block_count:,} × {vector_length:,} states, but the model has {len(model.states):,}."
        )
    limits.require_within("numbers in the vectors", len(vector_list) * vector_length, 4 * limits.ENTRIES)
    action = np.empty(len(vector_list), np.int64)
    block = np.empty(len(vector_list), np.int64)
    values = np.empty((len(vector_list), members.shape[1]))
    for index, element in enumerate(vector_list):
        location = f"vector {index + 1}"
        action[index] = parse_index(f"{location}: the action", element.get("action", ""), len(model.actions))
        block[index] = parse_index(f"{location}: obsValue", element.get("obsValue", "0"), block_count)
        values[index] = _parse_vector(location, element, vector_length)[: members.shape[1]]
    return VectorPolicy(model, members, block, action, values)


def _parse_vector(location: str, element: Element, vector_length: int) -> Array:
    if element.tag != "SparseVector":
        return parse_numbers(location, element.text or "", vector_length)
    values = np.zeros(vector_length)
    for entry in element:
        index, value = parse_numbers(location, entry.text or "", 2)
        values[parse_index(f"{location}: the entry", f"{index:.15g}", vector_length)] = value
    return values
