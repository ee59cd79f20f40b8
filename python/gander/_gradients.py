"""Gradients of the logits, for each row of a batch, laid out as a cache lays out activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gander import _forward
from gander._arrays import Array, allocate, floats, shape_of, to_numpy
from gander._batch import Batch
from gander._core import Core, progress_callback
from gander._ffi import call, ffi, lib, output, sized, to_c
from gander._run import Recording
from gander.errors import ArgumentError, NotFoundError, UnsupportedError
from gander.hooks import Filter, HookPoint, Select, Target
from gander.progress import reporter
from gander.state import State, recurrent_names

Metric: TypeAlias = Callable[[Any], Any]
"""Turns a PyTorch tensor of logits, [batch, tokens, vocabulary], into one number."""

_ADVICE = "choose fewer points or tokens"


def _describe(core: Core, name: Any, position: int, n_tokens: int) -> Any:
    describe = lib.gander_gradient_describe
    return output("gander_tensor", describe, core.handle.pointer, name, position, n_tokens)


def check_model(core: Core) -> None:
    """Refuses a model that has no gradients, and any hook that might edit the forward pass."""
    _describe(core, to_c(core.points.all[0].name), 0, 1)
    if editing := [hook for hook in core.hooks if not hook.reads_only]:
        raise UnsupportedError(
            f"no gradient passes the hook on {editing[0].target.point.name}; remove it, add it "
            "with reads_only=True, or give its edit as `add`"
        )


def _parts(wrt: Filter) -> Iterator[Filter]:
    if isinstance(wrt, list | tuple):
        for part in wrt:
            yield from _parts(part)
    else:
        yield wrt


def _is_one_name(part: Filter) -> bool:
    names = part.names if isinstance(part, Select) else part
    return isinstance(names, str) and "*" not in names


def _read_wrt(core: Core, wrt: Filter) -> tuple[dict[str, Target], list[str]]:
    """The points and the state's arrays. A pattern leaves out the points without a gradient."""
    with State(core.handle)._use() as state:
        recurrent = recurrent_names(state)
    kinds = {"state", *(name.split(".")[0] for name in recurrent)}
    targets: dict[str, Target] = {}
    arrays: list[str] = []
    for part in _parts(wrt):
        if isinstance(part, str) and part.split(".")[0] in kinds:
            if not (found := [name for name in recurrent if fnmatchcase(name, part)]):
                raise NotFoundError(
                    f'no recurrent array is named "{part}"; model.new_state().keys() lists all'
                )
            arrays += found
            continue
        for target in core.points.select(part):
            if target.point.has_gradient or _is_one_name(part):
                first = targets.setdefault(target.point.name, target)
                if (first.point.heads, first.positions) != (target.point.heads, target.positions):
                    raise ArgumentError(f"wrt selects {target.point.name} in two ways; merge them")
    if not targets and not arrays:
        raise ArgumentError("wrt matches nothing that has a gradient; see HookPoint.has_gradient")
    return targets, list(dict.fromkeys(arrays))


def _value_shape(point: HookPoint, batch: Batch) -> tuple[int, ...]:
    if point.heads_first:
        return (len(batch.rows), point.shape[0], batch.width, *point.shape[1:])
    return (len(batch.rows), batch.width, *point.shape)


def read_added(core: Core, batch: Batch, add: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Each array, broadcast to the shape that a cache has for its point."""
    added = {}
    for name, given in add.items():
        shape, array = _value_shape(core.points.find(name), batch), to_numpy(given)
        try:
            added[name] = np.broadcast_to(array.astype(np.float32, copy=False), shape)
        except ValueError:
            raise ArgumentError(
                f"what is added to {name} must broadcast to {list(shape)}, and has shape "
                f"{list(array.shape)}"
            ) from None
    return added


def logits(core: Core, batch: Batch, added: Mapping[str, Array]) -> Any:
    """The logits whose gradient `vjp` takes. No state advances."""

    def adding(array: Array) -> Callable[[Any, HookPoint], Any]:
        return lambda value, _: to_numpy(value) + array

    hooks = [hook for name, x in added.items() for hook in core.points.hooks(name, adding(x))]
    return _forward.forward(core, batch.fork(), hooks, (), "logits", False)


def differentiate(metric: Metric, values: Any) -> Array:
    import torch

    with torch.enable_grad():
        leaf = torch.as_tensor(values).requires_grad_()
        number = metric(leaf)
        if not isinstance(number, torch.Tensor) or number.numel() != 1 or not number.requires_grad:
            raise ArgumentError("the metric must compute one number from the logits, in PyTorch")
        return to_numpy(torch.autograd.grad(number, leaf)[0])


def _read_d_logits(core: Core, batch: Batch, given: ArrayLike) -> Array:
    array, shape = to_numpy(given), (len(batch.rows), batch.width, core.info.vocabulary)
    if shape not in (array.shape, (1, *array.shape)):
        raise ArgumentError(
            f"d_logits must have the logits' shape, {list(shape)}, not {list(array.shape)}"
        )
    return array.reshape(shape)


def _row_vjp(
    core: Core, batch: Batch, row: int, d_logits: Array, names: list[str], add: Mapping[str, Array]
) -> dict[str, Array]:
    tokens, columns = np.ascontiguousarray(batch.rows[row]), batch.columns(row)
    c_names = {name: to_c(name) for name in (*names, *add)}

    def describe(name: str) -> Any:
        return _describe(core, c_names[name], batch.starts[row], len(tokens))

    def tensors(arrays: Mapping[str, Array]) -> Any:
        listed = ffi.new("gander_tensor[]", len(arrays))
        for i, (name, array) in enumerate(arrays.items()):
            listed[i] = describe(name)
            listed[i].data = ffi.cast("void *", array.ctypes.data)
        return listed

    def own_part(name: str, array: Array) -> Array:
        is_second = core.points.find(name).heads_first
        return np.ascontiguousarray(array[row, :, columns] if is_second else array[row, columns])

    found = {name: allocate(name, shape_of(describe(name)), _ADVICE) for name in names}
    added = {name: own_part(name, array) for name, array in add.items()}
    given = {
        "tokens": ffi.from_buffer("int32_t[]", tokens),
        "d_logits": floats(np.ascontiguousarray(d_logits[row, columns], np.float32)),
        "wrt": tensors(found),
        "added": tensors(added),
    }
    counts = {"n_tokens": len(tokens), "n_wrt": len(found), "n_added": len(added)}
    start = batch.states[row]._use() if batch.states else nullcontext(ffi.NULL)
    with start as state, reporter(core.progress) as report:
        options = sized("gander_vjp_options", state=state, **given, **counts)
        options.progress.report = _kept = progress_callback(report)
        call(lib.gander_vjp, core.handle.pointer, options)
    return found


def _place(recording: Recording, row: int, start: int, gradient: Array) -> None:
    """Copies the chosen heads and positions of one row's gradient into the batch's."""
    point, target = recording.point, recording.values[row]
    if point.heads_first:
        target, gradient = target.swapaxes(0, 1), gradient.swapaxes(0, 1)
    if point.heads is not None:
        gradient = gradient[:, list(point.heads)]
    for column, position in enumerate(recording.positions[row]):
        if position >= 0:
            target[column, ..., : gradient.shape[-1]] = gradient[position - start]


def vjp(
    core: Core,
    batch: Batch,
    d_logits: ArrayLike,
    wrt: Filter,
    added: Mapping[str, Array],
    has_own_states: bool,
) -> dict[str, Array]:
    """Rows that do not have their own states share one, whose gradient is the sum of theirs."""
    batch.check_not_empty()
    checked = _read_d_logits(core, batch, d_logits)
    targets, arrays = _read_wrt(core, wrt)
    recordings = {name: Recording(t, batch, batch.positions()) for name, t in targets.items()}
    for name, recording in recordings.items():
        recording.values = allocate(name, recording.shape, _ADVICE)
    of_states: dict[str, list[Array]] = {name: [] for name in arrays}
    for row, start in enumerate(batch.starts):
        found = _row_vjp(core, batch, row, checked, [*targets, *arrays], added)
        for name, recording in recordings.items():
            _place(recording, row, start, found[name])
        for name, rows in of_states.items():
            if rows and not has_own_states:
                rows[0] += found[name]
            else:
                rows.append(found[name])
    return {name: recording.values for name, recording in recordings.items()} | {
        name: np.stack(rows) if has_own_states else rows[0] for name, rows in of_states.items()
    }
