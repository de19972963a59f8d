"""Exporting a backbone to ONNX."""

import os

import torch
from torch import Tensor, nn

from pointgraph.models.hierarchy import Hierarchy


class _OnTensors(nn.Module):
    def __init__(self, model: nn.Module, hierarchy: Hierarchy, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.rebuild = hierarchy.with_tensors

    def forward(self, values: list[Tensor]) -> Tensor:
        tensors = dict(zip(self.names, values, strict=True))
        return self.model(tensors.get("x"), hierarchy=self.rebuild(tensors))


def to_onnx(model: nn.Module, x: Tensor | None, hierarchy: Hierarchy, path: str | os.PathLike[str]) -> None:
    """Export a backbone in eval mode, for any number of points and clouds. It needs `onnx` and `onnxscript`.

    The file's inputs are `"x"` and the `tensors()` of a hierarchy. It does not check their indices.

    Args:
        model: A module that is called as `model(x, hierarchy=hierarchy)` and returns a tensor.
        x: Example features, or `None` for a model that takes none.
        hierarchy: What `prepare` gave for their points.
        path: The file to write.
    """
    if any(module.training for module in model.modules()):
        raise ValueError("the model is in training mode; call `model.eval()` before exporting it")
    with torch.no_grad():
        model(x, hierarchy=hierarchy)  # The exporter would bury an error's message.
    tensors = hierarchy.tensors() if x is None else {"x": x, **hierarchy.tensors()}
    values = [tensor.detach().clone() for tensor in tensors.values()]  # Aliases would become one input.
    # A coordinate's or a feature's axis keeps its length.
    axes = [range(1 if value.is_floating_point() else value.dim()) for value in values]
    torch.onnx.export(
        _OnTensors(model, hierarchy, [*tensors]).eval(),
        (values,),
        path,
        input_names=[*tensors],
        output_names=["out"],
        dynamic_shapes=([dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes],),
        external_data=False,
        verbose=False,
    )
