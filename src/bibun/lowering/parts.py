"""Divides one nest into equal parts, which threads can run apart."""

from bibun.lowering.indices import Coordinate, along, loops_of
from bibun.lowering.nest import REDUCTIONS, Operation, Port, Sketch, Store


def divided(sketch: Sketch, loop: int, parts: int, *, shared: bool = True) -> Sketch:
    """The same nest, with a new last loop over equal parts of `loop`. Ports that are in pieces walk it already."""
    length, new = sketch.lengths[loop] // parts, len(sketch.lengths)

    def moved(at: Coordinate) -> Coordinate:
        return at._replace(steps=(*((new, step * length) for each, step in at.steps if each == loop), *at.steps))

    return sketch._replace(
        lengths=(*sketch.lengths[:loop], length, *sketch.lengths[loop + 1 :], parts),
        ports=tuple(
            port if new in loops_of(port.at) else port._replace(at=tuple(map(moved, port.at))) for port in sketch.ports
        ),
        reduced=sketch.reduced + (new,) * (loop in sketch.reduced and not shared),
        ordered=sketch.ordered + (new,) * (loop in sketch.ordered),
        shared=new if shared else None,
    )


def in_two_stages(sketch: Sketch, loop: int, parts: int) -> tuple[Sketch, Sketch]:
    """One nest reduces each part of a reduced `loop`; a second combines those results, and does the rest.

    Both have the sketch's ports, though neither uses all, and then one more for each reduction's partial results.
    """
    first = divided(sketch, loop, parts)
    outer = [each for each in range(len(sketch.lengths)) if each not in sketch.reduced]
    shape, at = (parts, *(sketch.lengths[each] for each in outer)), tuple(map(along, (first.shared or 0, *outer)))
    operations, stores = list(sketch.operations), []
    ports: list[Port] = []
    for number, (name, _, dtype, _) in enumerate(sketch.operations):
        if name in REDUCTIONS:
            port = len(sketch.ports) + len(ports)
            ports.append(Port(shape, dtype, at, None, in_pieces=True))
            stores.append(Store(number, port))
    # The loads of the partial results go in front, which moves every other operation along.
    loads = [Operation("load", (), operations[store.operation].dtype, store.port) for store in stores]
    combined = [each._replace(operands=tuple(n + len(loads) for n in each.operands)) for each in operations]
    for position, store in enumerate(stores):
        name, _, dtype, _ = operations[store.operation]
        combined[store.operation] = Operation("sum" if name == "dot" else name, (position,), dtype)
    second = sketch._replace(
        lengths=(*(1 if each in sketch.reduced else n for each, n in enumerate(sketch.lengths)), parts),
        reduced=(*sketch.reduced, len(sketch.lengths)),
        operations=(*loads, *combined),
        stores=tuple(each._replace(operation=each.operation + len(loads)) for each in sketch.stores if not each.inner),
        ports=(*sketch.ports, *ports),
    )
    inner = [each for each in sketch.stores if each.inner]
    return first._replace(stores=(*inner, *stores), ports=(*first.ports, *ports), ordered=()), second
