"""Making a kernel known to torch: its operator, fake, gradient, second derivative and eager shortcut.

The dispatcher costs more than a small kernel does, so a call skips it unless some tool is watching.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.flop_counter import register_flop_formula

from pointgraph import kernels
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.memory import all_in_memory
from pointgraph.kernels.operands import Results
from pointgraph.runtime.modes import Modes, is_watched
from pointgraph.runtime.operators import ORDINARY_TENSORS, on_their_own

Operands = TypeVar("Operands", bound=NamedTuple)
AutogradContext = Any  # Torch's own has no declared attributes.

_STAND_INS = FakeTensor, FunctionalTensor
_READABLE = ORDINARY_TENSORS + _STAND_INS
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
_SCHEMA = (
    _SCHEMA_TYPES | {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()} | {Sequence[Tensor]: "Tensor[]"}
)
_form = operator.attrgetter("dtype", "shape", "is_cpu")
_ABSENT = (0, 0, 0, 0, 0)  # An operator cannot return `None`, so a tensor of this shape stands for it.


class Operation(Generic[Operands]):
    """A differentiable function of a named tuple of operands, the first of which is a tensor.

    A kernel file has `allocate(operands)`, `forward(operands, results)` and `backward(operands, saved, grad_results,
    wanted)`. Its `SAVED` lists the results that backward needs, and its `PLAIN_GRADIENTS` the operands that it leaves
    to the plain definition. A file that has several methods has `choose(operands)`, which returns the file to use.

    Args:
        name: The operator's.
        kind: The type of the operands. One named `residual` must be only added to the last result.
        kernel_name: As `kernels.find` takes it.
        plain: The definition in torch. It is also the fallback, the second derivative and the export.
        flops: The arithmetic in the forward's products, for torch's counter.
        lean_plain: Stands in for `plain` after a `KernelError`, if `plain` spends memory on its second derivative.
    """

    def __init__(
        self,
        name: str,
        kind: type[Operands],
        kernel_name: ModuleType,
        plain: Callable[[Operands], Results],
        flops: Callable[[Operands], int] | None = None,
        lean_plain: Callable[[Operands], Results] | None = None,
    ) -> None:
        self.kind, self.kernel_name, self.plain = kind, kernel_name, plain
        self._lean_plain = lean_plain or plain
        self._failed: set[Hashable] = set()
        """The kinds of call whose forward kernel has failed, and so has saved nothing for its backward."""
        hints = get_type_hints(kind)
        self.tensor_places = [place for place, hint in enumerate(hints.values()) if hint in (Tensor, Tensor | None)]
        self.residual_place = kind._fields.index("residual") if "residual" in hints else None
        fields = ", ".join(f"{_SCHEMA[hint]} {field}" for field, hint in hints.items())
        self._operator = _register(f"pointgraph::{name}", self._operator_forward, schema=f"({fields}) -> Tensor[]")
        self._operator.register_fake(functools.partial(self._operator_forward, fills=False))
        self._operator.register_autograd(self._operator_gradients, setup_context=self._operator_save)
        schema = f"(Tensor?[] results, Tensor?[] grad_results, int[] wanted, {fields}) -> Tensor[]"
        self._backward_operator = _register(f"pointgraph::{name}_backward", self._operator_backward, schema=schema)
        self._backward_operator.register_fake(
            lambda _, __, wanted, *fields: [fields[place].new_empty(fields[place].shape) for place in wanted]
        )
        if flops is not None:
            register = functools.partial(register_flop_formula, get_raw=True)
            register(getattr(torch.ops.pointgraph, name))(lambda *fields, **_: flops(kind._make(fields)))
            register(getattr(torch.ops.pointgraph, f"{name}_backward"))(
                lambda *fields, **_: 2 * flops(kind._make(fields[3:]))
            )

    def __call__(self, operands: Operands, kernel: ModuleType | None, modes: Modes) -> Results:
        """The results, from `kernel` if there is one and it can read the operands."""
        if kernel is None:
            return self.plain(operands)
        is_direct, trains = not modes.is_watched, False
        for place in self.tensor_places:
            if (tensor := operands[place]) is not None:
                trains = trains or tensor.requires_grad
                if type(tensor) not in ORDINARY_TENSORS:
                    if type(tensor) not in _STAND_INS:  # A subclass gives each plain operation its own meaning.
                        return self.plain(operands)
                    is_direct = False
        if not is_direct:
            return _with_none(self._operator(*operands))
        records, results = torch.is_grad_enabled(), kernel.allocate(operands)
        try:
            torch._C._set_grad_enabled(False)  # `no_grad` would cost as much as a small kernel.
            kernel.forward(operands, results)
        except KernelError as error:
            self._fill_without_kernel(operands, results, error)
        finally:
            torch._C._set_grad_enabled(records)
        return _record(self, kernel, results, *operands) if trains and records else results

    def _fill_without_kernel(self, operands: Operands, results: Results, error: KernelError) -> None:
        error.warn()
        self._failed.add(_kind_of_call(operands[0]))
        with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
            for result, values in zip(results, self._lean_plain(operands), strict=False):
                if result is not None and values is not None:
                    result.copy_(values)

    def gradients(self, ctx: AutogradContext, needed: Sequence[bool], grad_results: Results) -> list[Tensor | None]:
        """The gradient of each operand that is `needed`."""
        saved, fields = ctx.saved_tensors, ctx.fields.copy()
        for place, tensor in zip(ctx.places, saved, strict=False):
            fields[place] = tensor
        operands, wanted = self.kind._make(fields), [*filter(needed.__getitem__, ctx.places)]
        given, is_readable = [], True
        for grad in grad_results:
            if grad is not None:
                given.append(grad)
                is_readable = is_readable and type(grad) in _READABLE and torch._C._has_storage(grad)
        results, left_out = list(saved[len(ctx.places) :]), vars(ctx.kernel).get("PLAIN_GRADIENTS", ())
        if not given or not wanted:
            found: Results = [None] * len(wanted)
        elif (
            torch.is_grad_enabled()
            or (left_out and any(operands._fields[place] in left_out for place in wanted))
            or not getattr(operands, "trains", True)  # A graph that was traced without gradients.
            or not is_readable
            # `Module.to` changes parameters in place, unnoticed by autograd.
            or ctx.forms != [*map(_form, saved[: len(ctx.places)])]
        ):
            found = self._plain_gradients(self.plain, operands, grad_results, wanted)
        elif is_watched() or type(given[0]) in _STAND_INS:
            found = self._backward_operator(results, grad_results, wanted, *operands)
        else:
            found = self._kernel_gradients(ctx.kernel, operands, results, grad_results, wanted)
        grads: list[Tensor | None] = [None] * len(fields)
        for place, grad in zip(wanted, found, strict=True):
            grads[place] = grad
        if self.residual_place is not None and needed[self.residual_place]:
            grads[self.residual_place] = grad_results[-1]
        return grads

    def _kernel_gradients(
        self, kernel: ModuleType, operands: Operands, results: Results, grad_results: Results, wanted: list[int]
    ) -> list[Tensor]:
        names = [*map(operands._fields.__getitem__, wanted)]
        upstream = all_in_memory(grad_results)
        if not self._failed or _kind_of_call(operands[0]) not in self._failed:
            try:
                return [*map(kernel.backward(operands, results, upstream, names).__getitem__, names)]
            except KernelError as error:
                error.warn()
        with torch.no_grad(), _with_autograd():
            grads = self._plain_gradients(self._lean_plain, operands, upstream, wanted)
        pairs = zip(wanted, grads, strict=True)
        return [torch.zeros_like(operands[place]) if grad is None else grad for place, grad in pairs]

    def _plain_gradients(
        self, plain: Callable[[Operands], Results], operands: Operands, grad_results: Results, wanted: list[int]
    ) -> Results:
        """Run the plain definition, and differentiate that."""
        fields, records = list(operands), torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(fields[0].device.type, enabled=False):
            for place in wanted:  # Fresh aliases keep apart the gradients of a tensor that was passed twice.
                fields[place] = fields[place].view_as(fields[place]).requires_grad_()
            results = plain(self.kind._make(fields))
        pairs = zip(results, grad_results, strict=False)
        used = [
            (out, grad.to(out.dtype))
            for out, grad in pairs
            if out is not None and grad is not None and out.requires_grad
        ]
        outputs, grad_outputs = [out for out, _ in used], [grad for _, grad in used]
        inputs = [fields[place] for place in wanted]
        return torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=records, allow_unused=True)

    def _traced_kernel(self, fields: Sequence[Tensor]) -> ModuleType:
        if (kernel := kernels.find(self.kernel_name, tensor := fields[0], even_if_disabled=True)) is None:
            raise RuntimeError(f"this graph was traced with kernels that cannot run on {tensor.device}; trace it again")
        return kernel.choose(self.kind._make(fields), must_run=True) if hasattr(kernel, "choose") else kernel

    def _operator_forward(self, *fields: Tensor, fills: bool = True) -> list[Tensor]:
        operands, kernel = self.kind._make(fields), self._traced_kernel(fields)
        results = kernel.allocate(operands)
        if fills:
            try:
                kernel.forward(operands, results)
            except KernelError as error:
                self._fill_without_kernel(operands, results, error)
        return on_their_own([fields[0].new_empty(_ABSENT) if result is None else result for result in results])

    def _operator_backward(
        self, results: Results, grad_results: Results, wanted: list[int], *fields: Tensor
    ) -> Results:
        kernel = self._traced_kernel(fields)
        grads = self._kernel_gradients(kernel, self.kind._make(fields), results, grad_results, wanted)
        return on_their_own([grad.to(fields[place].dtype) for place, grad in zip(wanted, grads, strict=True)])

    def _operator_save(self, ctx: AutogradContext, inputs: Sequence[Tensor], output: list[Tensor]) -> None:
        _Node.forward(ctx, self, self._traced_kernel(inputs), _with_none(output), *inputs)

    def _operator_gradients(self, ctx: AutogradContext, grad_results: Results) -> tuple[object, ...]:
        grads = self.gradients(ctx, ctx.needs_input_grad, _with_none(grad_results))
        return tuple(
            [None] * len(field) if isinstance(field, list) else grad
            for field, grad in zip(ctx.fields, grads, strict=True)
        )


def _register(name: str, function: Callable[..., object], schema: str) -> torch.library.CustomOpDef:
    return torch.library.custom_op(name, function, mutates_args=(), schema=schema)


def _kind_of_call(first: Tensor) -> Hashable:
    """Enough to tell layers apart, and the same in forward and backward, which share nothing else as operators."""
    return first.device, first.dtype, first.shape[1:]


def _with_autograd() -> AbstractContextManager[object]:
    """An operator's body runs below autograd, which the gradient of a plain definition needs."""
    excluded, keys = torch._C._dispatch_tls_local_exclude_set(), torch._C.DispatchKey
    excluded = excluded.remove(keys.AutogradFunctionality).remove(keys.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def _with_none(results: Results) -> Results:
    return [None if result is None or result.dim() == len(_ABSENT) else result for result in results]


class _Node(torch.autograd.Function):
    """Gives autograd the results that a kernel has filled."""

    @staticmethod
    def forward(
        ctx: AutogradContext, operation: Operation, kernel: ModuleType, results: Results, *fields: object
    ) -> Results:
        """Save the floating-point tensors. Indices stay out of reach of autograd's hooks, since kernels trust them."""
        ctx.set_materialize_grads(False)
        kept: list[Any] = list(fields)
        places, tensors = [], []
        for place in operation.tensor_places:
            if (tensor := kept[place]) is not None and tensor.is_floating_point():
                kept[place] = None
                if place != operation.residual_place:
                    places.append(place)
                    tensors.append(tensor)
        ctx.operation, ctx.kernel, ctx.fields = operation, kernel, kept
        ctx.places, ctx.forms = places, [*map(_form, tensors)]
        ctx.save_for_backward(*tensors, *map(results.__getitem__, vars(kernel).get("SAVED", ())))
        return tuple(results)

    @staticmethod
    def backward(ctx: AutogradContext, *grad_results: Tensor | None) -> Results:
        return None, None, None, *ctx.operation.gradients(ctx, ctx.needs_input_grad[3:], grad_results)


_record = super(torch.autograd.Function, _Node).apply
"""`_Node.apply` without its search for the wrappers of `torch.func`, under which no kernel runs."""
