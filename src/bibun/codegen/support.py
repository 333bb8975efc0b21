"""Which nodes of a tape code can be generated for. The others go to a library, or call back into Python."""

from bibun.codegen.elementwise import LOWERING_RULES
from bibun.lowering.fusion import is_prefix_sum
from bibun.ops import elementwise, special
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.gathering import gather, scatter
from bibun.ops.primitive import Primitive
from bibun.ops.shaping import cast, reduce_sum
from bibun.ops.windows import place
from bibun.tape.tape import Node, Tape

# By identity: a user's own primitive may have any name.
NATIVE_ELEMENTWISE = {
    value: LOWERING_RULES[value.name].kinds
    for module in (elementwise, special)
    for value in vars(module).values()
    if isinstance(value, Primitive) and value.name in LOWERING_RULES
}
_STRUCTURAL = (
    cast,
    reduce_sum,
    reduce_max,
    reduce_min,
    contract,
    place,
    gather,
    scatter,
    dynamic_slice,
    dynamic_update_slice,
)


def has_kernel(node: Node, tape: Tape, *, on_host: bool = True) -> bool:
    primitive = node.primitive
    if primitive not in NATIVE_ELEMENTWISE and primitive not in _STRUCTURAL and not is_prefix_sum(node):
        return False
    dtypes = [tape.nodes[operand].type.dtype for operand in node.operands]
    if not all(dtype.isnative and dtype.char not in "eg" for dtype in (*dtypes, node.type.dtype)):
        return False
    if primitive in _STRUCTURAL or is_prefix_sum(node):
        return primitive is not contract or dtypes[0].kind != "b"
    if LOWERING_RULES[primitive.name].needs_host and not on_host:
        return False
    return dtypes[-1].kind in NATIVE_ELEMENTWISE[primitive] and len(set(dtypes[primitive is elementwise.where :])) == 1
