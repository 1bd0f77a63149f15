"""A model's dynamic axes as variables, some of which follow from others."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from trtd.base.patterns import is_mask
from trtd.compiler.graph.structure import name_of
from trtd.compiler.shapes.roles import Role, is_meaningful, roles_of
from trtd.runtime.protocol import AxisRequest

Sizes = Mapping[str, int]
Span = tuple[int, int, int]  # Min, opt and max.

_TERM = re.compile(r"(?:(\d{1,6})\s*\*\s*)?(.+)", re.DOTALL)


@dataclass(eq=False)
class Variable:
    """Axes that are always equal."""

    name: str
    role: Role
    written: Span | None
    places: list[tuple[str, int]] = field(default_factory=list)  # Each an input and a position.
    # With terms, its size is their sum plus the offset. Each is a variable, and its factor.
    terms: dict[str, int] = field(default_factory=dict)
    offset: int = 0


class Space:
    def __init__(
        self,
        axes: list[AxisRequest],
        graph: ir.Graph,
        guess_masks: bool,
        runs_one_item: bool = True,
    ) -> None:
        self.variables: dict[str, Variable] = {}
        self._declared = {
            name_of(value): [size if isinstance(size, int) else 0 for size in value.shape or ()]
            for value in graph.inputs
        }
        pairs = list(zip(axes, roles_of(axes, graph, runs_one_item), strict=True))
        order, keys = list(Role), dict[object, str]()
        for axis, role in pairs:
            namesakes = (r for other, r in pairs if axis["name"] and other["name"] == axis["name"])
            role = min(namesakes, key=order.index, default=role)
            label = axis["name"] or f"{axis['input']}[{axis['position']}]"
            written = (span[0], span[1], span[2]) if (span := axis["span"]) else None
            # A decoder's dozens of unnamed caches would take too long to relate one by one.
            is_merged = role in (Role.BATCH, Role.PAST) and not is_meaningful(axis["name"])
            position = axis["position"] * (role is Role.PAST)
            name = keys.setdefault((role, position, written) if is_merged else label, label)
            variable = self.variables.setdefault(name, Variable(name, role, written))
            variable.places.append((axis["input"], axis["position"]))
        sums = {axis["name"]: axis["sum"] for axis in axes}
        for variable in self.variables.values():
            if not variable.written:
                self._follow_label(variable, sums.get(variable.name) or variable.name)
        if guess_masks:
            self._join_masks_to_the_past()

    @property
    def free(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if not variable.terms]

    def size(self, name: str, sizes: Sizes, shifts: Sizes) -> int:
        variable = self.variables[name]
        parts = [factor * self.size(term, sizes, shifts) for term, factor in variable.terms.items()]
        return (sum(parts) + variable.offset if parts else sizes[name]) + shifts.get(name, 0)

    def shapes(self, sizes: Sizes, shifts: Sizes | None = None) -> dict[str, tuple[int, ...]]:
        """Every input's shape. `shifts` moves variables off the sizes that they would have."""
        shapes = {name: list(shape) for name, shape in self._declared.items()}
        for variable in self.variables.values():
            size = max(self.size(variable.name, sizes, shifts or {}), 0)
            for name, position in variable.places:
                shapes[name][position] = size
        return {name: tuple(shape) for name, shape in shapes.items()}

    def tie(self, follower: Variable, leader: Variable, factor: int, sizes: Sizes) -> None:
        """From `sizes` on, `follower` grows by `factor` for each step of `leader`."""
        if not follower.terms:
            follower.offset = sizes[follower.name]
        follower.offset -= factor * sizes[leader.name]
        follower.terms[leader.name] = follower.terms.get(leader.name, 0) + factor

    def _follow_label(self, variable: Variable, label: str) -> None:
        """Exporters name an axis by a sum such as "past + 1", or by a product such as "2*h"."""
        terms, offset = dict[str, int](), 0
        for part in label.split("+"):
            if not (match := _TERM.fullmatch(part.strip())):
                return
            factor, name = int(match[1] or 1), match[2]
            if name.isdecimal() and len(name) < 10:
                offset += factor * int(name)
            elif name in self.variables and not self._depends(name, variable.name):
                terms[name] = terms.get(name, 0) + factor
            else:
                return
        variable.terms, variable.offset = terms, offset

    def _depends(self, name: str, on: str) -> bool:
        return name == on or any(self._depends(term, on) for term in self.variables[name].terms)

    def _join_masks_to_the_past(self) -> None:
        """A decoder's mask spans the past and the new tokens, whatever its axis is called."""
        pasts = [v for v in self.free if v.role is Role.PAST]
        tokens = [v for v in self.variables.values() if v.role is Role.TOKENS]
        masks = [v for v in tokens if all(is_mask(name) for name, _ in v.places)]
        new = [v for v in tokens if v not in masks and not v.terms]
        for mask in masks if len(pasts) == 1 else ():
            if not mask.written and not any(self._depends(v.name, mask.name) for v in pasts):
                mask.terms = {v.name: 1 for v in (*pasts, *new[:1])}
                mask.offset = 0 if new else mask.offset or 1
