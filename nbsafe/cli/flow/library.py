"""What calls of other people's code do: above all, which of them keep their arguments.

`Compose([f])` keeps `f`, while `sorted(rows, key=f)` and `frame.apply(f)` only call it. A call that is not
known to keep an argument is taken not to.
"""

from __future__ import annotations

import ast
import builtins
import re

from nbsafe.cli.flow.handles import CLOSED, opened_by, part_of
from nbsafe.cli.flow.loaders import Loaders
from nbsafe.cli.flow.table import (
    Container,
    Handle,
    Held,
    Rows,
    Table,
    Thing,
    Unknown,
    by_name,
    elements,
    fold,
    items_of,
    joined,
    new_list,
    only,
    rows_of,
    text_of,
)

PARTIAL = "functools.partial()"
_SOME_CORES = 8
# These take a loader without starting its workers.
_ONLY_LOOKS = r"len|print|display|type|isinstance|repr|str|id|dir|vars|help|append|format|check"

# Patterns for a class's origin. One with no package came by `import *` or `%run`.
_TORCH = r"(albumentations|kornia|monai|timm|torch(|_geometric|audio|data|io|text|vision))\.(.*\.)?"
_LOADER = rf"({_TORCH}\w*)?DataLoader"
_KEEPS_ALL = (
    r"argparse\.\w+|collections\.defaultdict|csv\.\w+|filter|map|io\.(BufferedReader|TextIOWrapper)|pathlib\.Path"
    r"|types\.SimpleNamespace|(torch|monai)\.(.*\.)?(?!\w*Tensor$)[A-Z]\w*"
)
# A class of this sort may read a file once and let it go.
_KEEPS_ALL_BUT_HANDLES = rf"{_TORCH}[A-Z]\w*|(.*\.)?(Compose|Lambda|(?=[A-Z])\w*(Dataset|Subset|Folder|Collator\w*))"
# A class's name, and a keyword that it keeps.
_KEPT_BY_ANY_CLASS = r"[A-Z]\w* (\w*(transform|augment|preprocess)\w*|\w*_fn|datasets?)"
_PARAMETERS = {
    "DataLoader": "dataset batch_size shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last timeout worker_init_fn multiprocessing_context",  # noqa: E501
    "Compose": "transforms",
    "ImageFolder": "root transform target_transform loader is_valid_file",
    "Lambda": "lambd",
    "Subset": "dataset indices",
}


def call(callee: Thing, arguments: Rows, node: ast.AST, table: Table, loaders: Loaders) -> Held:
    """Give what a call may return, and store what it stores. The list is empty where nothing is known."""
    origin, receiver = callee.origin, callee.receiver
    name = origin.rpartition(".")[2]
    first, second = arguments.get(0, []), arguments.get(1, [])
    keywords = {key: held for key, held in arguments.items() if not isinstance(key, int)}
    if not re.fullmatch(_ONLY_LOOKS, name):
        for held in arguments.values():
            loaders.use(held + elements(held))
    match origin:
        case "int" | "min" | "max":
            return fold(getattr(builtins, name), *arguments.values())
        case "range":
            return new_list(first + second)
        case "list" | "tuple" | "sorted":
            return new_list(elements(first))
        case "str.startswith" | "str.lower":
            return fold(getattr(str, name), [receiver], *arguments.values())
        case "os.getenv" | "os.environ.get":
            return [Unknown(), *second]
        case "dict" | "easydict.EasyDict":
            return [Container("dict", rows_of(first) | keywords)]
        case "dict.get":
            return items_of(receiver, first) or second
        case "dict.update":
            for key, held in (rows_of(first) | keywords).items():
                table.put(receiver, key, held)
        case "list.append":
            table.put(receiver, Unknown(), first)
        case "functools.partial":
            return [Thing(PARTIAL, by_name(arguments, ["func"]))]
        case "argparse.ArgumentParser().add_argument":
            for flag in only(str, first + second):
                table.put(receiver, flag.lstrip("-").replace("-", "_"), keywords.get("default", []))
        case "argparse.ArgumentParser().parse_args" if not elements(keywords.get("args", first)):
            return [receiver]  # With no command line, its rows of defaults are the options.
    match name:
        case "cpu_count":
            return [_SOME_CORES]
        case "get_context":
            return first
        case "get_start_method":
            return loaders.start_method
        case "set_start_method":
            loaders.start_method = keywords.get("method", first)
        case "run_line_magic" | "magic" | "load_extension":
            loaders.note_magic(f"{name} {text_of(first)} {text_of(second)}")
        case "random_split":
            return new_list([Thing(rows=by_name(arguments, ["dataset"]))])
        case "with_transform":
            return [Thing(rows={"transform": first})]
        case "set_transform":
            table.put(receiver, "transform", first)
        case "close" if isinstance(receiver, Handle):
            table.put(receiver, CLOSED, [True])
        case "__init__":
            # Either `super().__init__(...)` or `Base.__init__(self, ...)`.
            if "()" in origin:
                arguments = joined({0: [receiver]}, arguments)
            arguments = by_name(arguments, ["self"])
            for instance in only(Thing, arguments.pop("self", [])):
                _construct(instance, re.sub(r"(\(\))?\.__init__", "", origin), arguments, node, loaders)
    result = Unknown(f"{origin}()")
    _construct(result, origin, arguments, node, loaders)
    return opened_by(origin, arguments, node) or part_of(receiver, result.origin) or [result]


def _construct(instance: Thing, cls: str, arguments: Rows, node: ast.AST, loaders: Loaders) -> None:
    """Store in `instance` the arguments that a library's class keeps."""
    name = cls.rpartition(".")[2]
    if re.fullmatch(_LOADER, cls):
        instance.node = node
        loaders.unused.append(instance)
        name = "DataLoader"
    for key, held in by_name(arguments, _PARAMETERS.get(name, "").split()).items():
        if key != "is_valid_file" and (
            instance.node
            or re.fullmatch(_KEEPS_ALL, cls)
            or (re.fullmatch(_KEEPS_ALL_BUT_HANDLES, cls) and not only(Handle, held))
            or re.fullmatch(_KEPT_BY_ANY_CLASS, f"{name} {key}")
        ):
            instance.rows[key] = held
