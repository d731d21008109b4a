"""What `rowforge show` says about a dump, worked out from shapes alone."""

from collections import Counter
from dataclasses import dataclass

from rowforge.core.trees import leaves
from rowforge.readers import Graph, annotations, cost, nodes


@dataclass(frozen=True)
class Summary:
    where: str
    form: str
    device: str
    batch: int | None
    inputs: dict[str, str]  # Each one's type, such as f32[2048, 512].
    outputs: list[str | None]
    weight_tensors: int
    weights: int
    weight_bytes: int
    flops: int  # Of matrix products, convolutions and attention.
    memory_bytes: int  # For one eager run, weights included.
    operators: dict[str, int]  # The commonest first.
    notes: list[str]


def summarize(graph: Graph) -> Summary:
    weights = [operand.example for operand in graph.with_role("weight")]
    names = Counter(nodes.name(node) for node in graph.traced.nodes if nodes.arguments(node))
    del names["sym_size"]
    return Summary(
        where=graph.where,
        form=graph.form,
        device=str(graph.device),
        batch=graph.batch,
        inputs={x.name: annotations.describe(x.example.dtype, x.example.shape) for x in graph.with_role("input")},
        outputs=[
            annotations.describe(node.meta["val"].dtype, nodes.shape(node)) if nodes.is_tensor(node) else None
            for node in leaves(graph.traced.output_node().args)
        ],
        weight_tensors=len(weights),
        weights=sum(weight.numel() for weight in weights),
        weight_bytes=sum(weight.nbytes for weight in weights),
        flops=cost.flops(graph.traced),
        memory_bytes=graph.memory,
        operators=dict(names.most_common()),
        notes=list(graph.notes),
    )
