"""`torch.compile(model, backend="rowforge")`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from rowforge.backend.cut import Compiled, Piece
from rowforge.backend.dynamo import changes, example
from rowforge.backend.inference import Inference, Options
from rowforge.backend.training import for_training
from rowforge.torch_compat import leaves_grad_mode_changed


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: dict[str, Any] | None = None, mode: Any = None
) -> Compiled:
    """Dynamo has checked the shapes, dtypes and devices of the arguments by the time that the result is called."""
    piece, chosen = Piece(module, example_inputs), Options.of(options or {}, mode)
    taken = module.graph.find_nodes(op="placeholder")
    if leaves_grad_mode_changed(module) or not any(isinstance(example(node), Tensor) for node in taken):
        return module.forward
    results = map(example, [*module.graph.output_node().all_input_nodes, *filter(changes, taken)])
    if any(isinstance(result, Tensor) and result.grad_fn is not None for result in results):
        return for_training(piece, chosen)
    return Inference.of(piece, chosen).compiled()
