"""Running a checked call on one device, in as many launches as it takes."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.core.op import Arrays, Call
from nki_kernels.core.partition import Box, between, index_of, shape_of
from nki_kernels.core.plans import plan_for
from nki_kernels.core.split import Part, parts_of, summed_results

MOST_TERMS = 8
"""Those of one box that wait at a time, so that memory doesn't grow with the launches."""


def run(call: Call) -> Arrays:
    """The results, by name."""
    made: Arrays = {}
    if call.has_results:
        simple = call.op.simplified(call)
        parts = parts_of(simple)
        made = _in_parts(simple, parts) if parts else call.op.launch(simple, plan_for(simple))
    return {
        name: made[name].reshape(t.shape) if name in made else call.zeros(t.shape, t.dtype)
        for name, t in call.results.items()
    }


def _in_parts(call: Call, parts: list[Part]) -> Arrays:
    """Parts that share a box of a result give terms of it, which are merged in order."""
    summed = summed_results(call, parts)
    each = call.in_terms(summed)
    seconds = call.op.reduction.merged_with if call.op.reduction else {}
    counts = Counter(place for part in parts for place in part.boxes(call).items())
    most = min(max(counts.values(), default=1), MOST_TERMS)
    finished: dict[str, dict[Box, Array]] = defaultdict(dict)
    waiting: dict[tuple[str, Box], dict[str, list[Array]]] = {}

    for part in parts:
        made = _fresh_results(each, part)
        for name, box in part.boxes(call).items():
            if name not in summed:
                finished[name][box] = made[name]
            elif name not in seconds.values():
                terms = waiting.setdefault((name, box), defaultdict(list))
                for together in filter(None, (name, seconds.get(name))):
                    terms[together].append(made[together])
                counts[name, box] -= 1
                if not counts[name, box]:
                    for merged, x in _merged(
                        call, name, box, waiting.pop((name, box)), most
                    ).items():
                        finished[merged][call.results[merged].box(part.fresh)] = x
                elif len(terms[name]) == MOST_TERMS:
                    terms.update({n: [x] for n, x in _merged(each, name, box, terms, most).items()})
    return {name: joined(call, name, pieces) for name, pieces in finished.items()}


def _fresh_results(call: Call, part: Part) -> Arrays:
    """Run a part, and drop what an earlier one has made."""
    made = run(call.part(part.spans, part.without))
    tensors = {name: call.results[name] for name in made}
    return {n: made[n][index_of(t.box(part.fresh), t.box(part.spans))] for n, t in tensors.items()}


def _merged(call: Call, name: str, box: Box, terms: dict[str, list[Array]], most: int) -> Arrays:
    reduction = call.op.reduction
    assert reduction is not None
    terms = reduction.filled(call, terms, most) if reduction.filled else terms
    return reduction.merge(call.part(call.results[name].spans(box)), terms)


def joined(call: Call, name: str, parts: dict[Box, Array]) -> Array:
    """A result from disjoint parts, with zeros between. Each is let go once it has been copied."""
    result, first = call.results[name], next(iter(parts))
    if first == result.box({}) or not isinstance(parts[first], np.ndarray):
        return _concatenated(call, name, parts, result.box({}))
    whole = np.zeros(result.shape, result.dtype)
    while parts:
        box, part = parts.popitem()
        whole[index_of(box)] = part
    return whole


def _concatenated(
    call: Call, name: str, parts: Mapping[Box, Array], within: Box, axis: int = 0
) -> Array:
    """The same for arrays that can't be assigned to, by joining slabs along one axis at a time."""
    if within in parts:
        return parts[within]
    if not parts:
        return call.zeros(shape_of(within), call.results[name].dtype)
    ends = [(box[axis].start, box[axis].stop) for box in (within, *parts)]
    spans = between(sorted({edge for pair in ends for edge in pair}))
    starting = {span.start: index for index, span in enumerate(spans)}
    slabs: dict[range, dict[Box, Array]] = {span: {} for span in spans}
    for box, part in parts.items():
        for span in spans[starting[box[axis].start] : starting.get(box[axis].stop)]:
            cut = (*box[:axis], span, *box[axis + 1 :])
            slabs[span][cut] = part if cut == box else part[index_of(cut, within=box)]
    arrays = [
        _concatenated(call, name, slab, (*within[:axis], span, *within[axis + 1 :]), axis + 1)
        for span, slab in slabs.items()
    ]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=axis)
