"""How a tensor lies over ranks: its mesh, and the groups that it was marked with."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from . import dtensor
from .axis import Axis, Group, as_axis
from .place import Place

_NOTES = "_gradmeter"
_serials = itertools.count()


@dataclass(frozen=True)
class Mark:
    axis: Axis
    dim: int | None  # None for copies.
    serial: int = field(compare=False)


@dataclass(frozen=True, eq=False)
class Spread:
    """Shared by all tensors that lie alike. `flat` is the axis that cuts them after flattening."""

    mesh: DeviceMesh | None = None
    placements: tuple[Placement, ...] = ()
    flat: Axis | None = None
    sharded: tuple[Axis, ...] = ()
    copied: tuple[Axis, ...] = ()

    @cached_property
    def is_member(self) -> bool:
        return self.mesh is None or self.mesh.get_coordinate() is not None

    @cached_property
    def mesh_axes(self) -> tuple[Axis, ...]:
        if self.mesh is None or not self.is_member:
            return ()
        return tuple(Axis(self.mesh.get_group(dim)) for dim in range(self.mesh.ndim))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The groups that hold pieces or, on a mesh, copies."""
        every = (*self.mesh_axes, *([self.flat] if self.flat else []), *self.sharded)
        return tuple(axis for axis in every if axis.size > 1)

    @cached_property
    def split_axes(self) -> tuple[Axis, ...]:
        """The groups whose ranks hold different pieces."""
        whole = [axis for axis, way in zip(self.mesh_axes, self.placements) if dtensor.shard_dim(way) is None]
        return tuple(axis for axis in self.axes if axis not in whole)

    @cached_property
    def cuts_its_mesh(self) -> bool:
        """Whether the mesh's ranks hold different pieces. Ranks outside the mesh know this too."""
        sizes = self.mesh.shape if self.mesh is not None else ()
        return any(
            size > 1 and dtensor.shard_dim(way) is not None for size, way in zip(sizes, self.placements)
        )

    @cached_property
    def job_axes(self) -> tuple[Axis, ...]:
        """The mesh's axes, if it is a slice of a mesh over the whole job, so that every rank has its like."""
        is_slice = self.mesh is not None and dtensor.root_size(self.mesh) == dist.get_world_size()
        return self.mesh_axes if is_slice else ()

    @cached_property
    def piece_count(self) -> int:
        return math.prod(axis.size for axis in self.split_axes)

    def place(self, shape: tuple[int, ...]) -> Place:
        """This rank's share, through the mesh alone, of a tensor of that shape."""
        place = Place.whole(shape)
        if not self.is_member:
            return replace(place, flat=range(0))
        coordinates = self.mesh.get_coordinate() if self.mesh is not None else ()
        for way, axis, index in zip(self.placements, self.mesh_axes, coordinates or ()):
            if (dim := dtensor.shard_dim(way)) is not None:
                place = place.chunk(dim % len(shape), axis.size, index, dtensor.split_factor(way))
        return place

    def __str__(self) -> str:
        names = (self.mesh is not None and self.mesh.mesh_dim_names) or itertools.count()
        sizes = self.mesh.shape if self.mesh is not None else ()
        parts = [f"{name}[{size}]:{way!r}" for name, size, way in zip(names, sizes, self.placements)]
        parts += [f"flat[{self.flat.size}]"] if self.flat else []
        parts += [f"marked[{axis.size}]" for axis in self.sharded]
        return " ".join(parts).replace("dim=", "") or "plain"


PLAIN = Spread()
_known: WeakValueDictionary[tuple[Any, ...], Spread] = WeakValueDictionary()


class Notes:
    """What gradmeter remembers of a tensor.

    It lives on the tensor because a weak reference from elsewhere would stop `Module.to` from swapping it.
    """

    __slots__ = ("gradient_placements", "marks", "settled_spec", "spec", "spread")

    def __init__(self) -> None:
        self.marks: tuple[Mark, ...] = ()
        self.spec: object = None
        self.spread: Spread | None = None
        self.settled_spec: object = None
        """That of a gradient which lay as `spread` says. Comparing placements again would cost far more."""
        self.gradient_placements: tuple[Placement, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # Process groups can't be saved, and `weights_only` loading allows this.


def notes_of(tensor: Tensor) -> Notes:
    notes = tensor.__dict__.get(_NOTES)
    if type(notes) is not Notes:
        notes = tensor.__dict__[_NOTES] = Notes()
    return notes


def marks_of(tensor: Tensor) -> tuple[Mark, ...]:
    return getattr(tensor.__dict__.get(_NOTES), "marks", ())


def spread_of(tensor: Tensor) -> Spread:
    spec = dtensor.spec_of(tensor) if isinstance(tensor, DTensor) else None
    if type(notes := tensor.__dict__.get(_NOTES)) is not Notes:
        if spec is None:
            return PLAIN
        notes = notes_of(tensor)
    if notes.spread is None or notes.spec is not spec:
        notes.spec, notes.spread, notes.settled_spec = spec, make_spread(spec, notes.marks), None
    return notes.spread


def summed(placements: Sequence[Placement]) -> tuple[Placement, ...]:
    """The placements once pending sums have been added up."""
    return tuple(Replicate() if way.is_partial() else way for way in placements)


def make_spread(spec: Any, marks: tuple[Mark, ...] = (), flat: Axis | None = None) -> Spread:
    """`spec` has a `mesh` and `placements`, or is None. Pending sums count as the copies they will be."""
    mesh = spec.mesh if spec else None
    placements = summed(spec.placements) if spec else ()
    sharded = tuple(mark.axis for mark in marks if mark.dim is not None)
    copied = tuple(mark.axis for mark in marks if mark.dim is None)
    groups = (tuple(id(axis.group) for axis in axes) for axes in ([flat] if flat else [], sharded, copied))
    return _known.setdefault((id(mesh), placements, *groups), Spread(mesh, placements, flat, sharded, copied))


def mark_sharded(parameter: Tensor, group: Group, dim: int = 0) -> None:
    """Says that the ranks of `group` hold consecutive pieces of one tensor along `dim`.

    This is for hand-made tensor or expert parallelism; a DTensor's own mesh needs no mark. Every rank of
    the group marks its piece, even an empty one, after the model is parallelised and materialised.
    """
    axis = _checked_axis(parameter, group)
    if not isinstance(dim, int) or not -parameter.ndim <= dim < parameter.ndim:
        raise ValueError(f"dim={dim!r} is not an axis of a parameter of shape {tuple(parameter.shape)}")
    if any(axis.crosses(other) for other in spread_of(parameter).mesh_axes):
        raise ValueError("The parameter is a DTensor whose mesh already covers ranks of this group")
    _mark(parameter, axis, dim % parameter.ndim)


def mark_replicated(parameter: Tensor, group: Group) -> None:
    """Says that the ranks of `group` hold copies that count once, as with a weight tied across stages."""
    _mark(parameter, _checked_axis(parameter, group), None)


def _checked_axis(parameter: Tensor, group: Group) -> Axis:
    if not isinstance(parameter, Tensor):
        raise TypeError(f"Mark each parameter by itself, not a {type(parameter).__name__}")
    return as_axis(group, "group")


def _mark(parameter: Tensor, axis: Axis, dim: int | None) -> None:
    notes = notes_of(parameter)
    notes.marks = (*(mark for mark in notes.marks if mark.axis != axis), Mark(axis, dim, next(_serials)))
    notes.spread = None
