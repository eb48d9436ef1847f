"""What goes on the tape. It is too long for the caches, so even a `tanh` is computed again."""

from numbakit.cells.graph import Kind, Node, ordered, with_rows
from numbakit.cells.narrow import is_narrow
from numbakit.cells.recurrence import varying


def to_save(results: list[Node], backward: list[Node], kept: list[Node]) -> list[Node]:
    """`kept`, and the least that gives the forward values which `backward` needs.

    A narrow step saves only what it reads of its inputs and its state.
    """
    nodes, repeats_all = with_rows(results), is_narrow(results)
    forward, changing = set(nodes), varying(nodes)
    needed = set(ordered(backward, lambda node: node in forward or not node.has_rows))
    cheap = {n for n in nodes if n.kind in (Kind.POINTWISE, Kind.MOVE) or (repeats_all and n.args)}
    saved = dict.fromkeys(kept)
    room: dict[Node, int] = {}  # that the tape still needs for a node, in items
    direct: set[Node] = set()  # the nodes that it would hold themselves
    for node in filter(changing.__contains__, nodes):
        from_args = sum(room.get(arg, 0) for arg in node.args)
        may_be_saved = not repeats_all or (node.op == "view" and node.args[0] in direct)
        if node not in cheap or (may_be_saved and node.size <= from_args):
            direct.add(node)
        room[node] = (
            0 if node in saved else min(node.size, node.size if node in direct else from_args)
        )
        waiting = [node] if node in needed else []
        while waiting:
            if room.get(each := waiting.pop()):
                saved |= {each: None} if each in direct else {}
                waiting += () if each in direct else each.args
                room[each] = 0
    # A later choice may have saved all that an earlier one is made of.
    known = forward - changing
    for node in filter(changing.__contains__, nodes):
        if node in cheap and all(arg in known or not arg.has_rows for arg in node.args):
            known.add(node)
            if node not in kept:
                saved.pop(node, None)
        elif node in saved:
            known.add(node)
    return list(saved)
