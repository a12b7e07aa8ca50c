"""Say that an object cannot cross in the user's own terms: the object that they made, and where they made it."""

from __future__ import annotations

import os
import sys
import types

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.reductions import PER_WORKER, Refusal
from nbsafe.checks import fixes
from nbsafe.graph import edges
from nbsafe.graph.walk import Node
from nbsafe.handles import files
from nbsafe.transport import obstacles

_PARTS_OF_OTHERS = frozenset({*sys.stdlib_module_names, "_cffi_backend", "cffi"})


def refused(node: Node, refusal: Refusal) -> Finding:
    """Turn the reason why an object cannot cross into a finding, with its fix as code where that can be known."""
    whole = recognisable(node)
    if whole is not node:
        reason = (
            refusal.reason
            if refusal.rule != "cannot-cross"
            else "It holds something that exists only in the notebook's process."
        )
        refusal = Refusal(
            obstacles.kind_of(whole.obj),
            reason,
            refusal.fix if refusal.rule != "cannot-cross" else PER_WORKER,
            refusal.rule,
        )
    fix = refusal.fix
    cache = next((link.parent for link in node.lineage() if link.step == "result"), None)
    if cache and PER_WORKER in fix:
        it = fixes.expression_of(cache) or str(cache.label)
        fix = f"If it is safe for each worker to call the function again, run `{it}.cache_clear()` before the loop."
    elif PER_WORKER in fix:
        fix = fix.replace(PER_WORKER, fixes.per_worker(whole))
        if introspect.class_attribute(type(whole.obj), "close") is not introspect.MISSING:
            fix = f"Call .close() on the old one, since some can be open only once. {fix}"
    elif refusal.command and (it := fixes.expression_of(node)):
        fix = f"{fix} Here that is `{it}.{refusal.command}`."
    elif refusal.is_open_for_writing and _is_temporary(node):
        fix = "Closing it would delete it. Keep its data in a file with a name, and give the dataset only that name."
    elif refusal.is_open_for_writing and (change := fixes.read_only(node)):
        fix = f"If nothing writes to it, close it and change {change}. Write from the training loop."
    return Finding(refusal.rule, "error", whole.path, refusal.what, refusal.reason, fix, place_of(whole))


def _is_temporary(node: Node) -> bool:
    has_no_name = (raw := files.raw_file(node.obj)) is not None and not os.fstat(raw.fileno()).st_nlink
    return has_no_name or any(introspect.package_name(link.obj) == "tempfile" for link in node.lineage())


def warning_at(node: Node, rule: str, what: str, outcome: str, fix: str) -> Finding:
    return Finding(rule, "warning", node.path, what, outcome, fix, place_of(node))


def recognisable(node: Node) -> Node:
    """Return the outermost library object of which this is a private part.

    A public part from another library stands for itself.
    """
    found, is_private = node, False
    for link in node.lineage():
        if (
            link.parent is None
            or link.step not in ("attribute", "item", "key", "part", "closure")
            or link.parent.step == "root"
        ):
            break
        holder = link.parent.obj
        is_private |= link.step == "attribute" and str(link.label).startswith("_")
        if origins.is_users_code(holder) or origins.is_users_code(type(holder)):
            break
        if introspect.package_name(holder) in _PARTS_OF_OTHERS or introspect.is_definition(holder):
            continue
        is_a_part = introspect.package_name(found.obj) in (*_PARTS_OF_OTHERS, introspect.package_name(holder))
        if not (is_private or is_a_part) or edges.holds(holder, origins.is_users_code, 2):
            break
        found, is_private = link.parent, False
    return found


def place_of(node: Node) -> str:
    """Return where the object was written, or else where the nearest name that leads to it was assigned."""
    if introspect.is_definition(node.obj):
        return origins.place_of(node.obj)
    if type(node.obj) is types.GeneratorType and node.obj.gi_code.co_name == "<genexpr>":
        return origins.place(node.obj.gi_code.co_filename, node.obj.gi_code.co_firstlineno)
    for link in node.lineage():
        if link.step == "global":
            return origins.place_of_assignment(link.label)
        if link.step in ("attribute", "member") and link.parent is not None:
            owner = link.parent.obj if link.step == "member" else type(link.parent.obj)
            for cls in filter(origins.is_notebook_code, introspect.mro(owner)):
                if found := origins.place_of_assignment(str(link.label), cls):
                    return found
    return ""
