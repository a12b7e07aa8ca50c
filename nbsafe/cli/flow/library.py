"""What the checker knows about other people's code: above all, which calls keep their arguments.

`Compose([f])` keeps `f`, while `sorted(rows, key=f)` and `frame.apply(f)` only call it. A call that is not
known to keep an argument is taken not to.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from nbsafe.cli.flow import containers, handles, operators
from nbsafe.cli.flow.memory import Memory
from nbsafe.cli.flow.values import (
    UNKNOWN,
    Arguments,
    Collection,
    Constant,
    Handle,
    Imported,
    Instance,
    Slots,
    Value,
    either,
    sequence,
)

# The notebook is read as it would run on Windows, so that its own guards for that platform count.
CONSTANTS = {"sys.platform": "win32", "os.name": "nt", "__name__": "__main__"}
_RESULTS: dict[str, object] = {"platform.system": "Windows"}
_SOME_CORES = 8
_FOLDED: dict[str, Callable[..., Any]] = {"int": int, "bool": bool, "min": min, "max": max, "round": round}
_TORCH_PACKAGES = frozenset(
    [
        "albumentations",
        "kornia",
        "monai",
        "timm",
        "torch",
        "torch_geometric",
        "torchaudio",
        "torchdata",
        "torchio",
        "torchtext",
        "torchvision",
    ]
)
_WRAPPER = re.compile(r"Dataset$|Subset$|Folder$|^Compose$|^Lambda$|Collator")
_KEPT_KEYWORD = re.compile(r"transform|augment|preprocess|_fn$|^datasets?$")
_USED_AT_ONCE = ("is_valid_file",)
_PARAMETERS = {
    "Compose": ("transforms",),
    "ConcatDataset": ("datasets",),
    "ChainDataset": ("datasets",),
    "DatasetFolder": ("root", "loader", "extensions", "transform", "target_transform", "is_valid_file"),
    "ImageFolder": ("root", "transform", "target_transform", "loader", "is_valid_file"),
    "Lambda": ("lambd",),
    "RandomApply": ("transforms",),
    "Subset": ("dataset", "indices"),
    "defaultdict": ("default_factory",),
}
_HOLDERS = frozenset(
    [
        "argparse.Namespace",
        "argparse.ArgumentParser",
        "collections.defaultdict",
        "csv.reader",
        "csv.writer",
        "csv.DictReader",
        "csv.DictWriter",
        "filter",
        "io.BufferedReader",
        "io.TextIOWrapper",
        "map",
        "pathlib.Path",
        "types.SimpleNamespace",
    ]
)


def is_loader_class(cls: Imported) -> bool:
    # A name with no package came by `import *` or `%run`.
    return cls.short_name.endswith("DataLoader") and (cls.package in _TORCH_PACKAGES or cls.name == "DataLoader")


def _keeps_arguments(cls: Imported) -> bool:
    if cls.name in _HOLDERS:
        return True
    is_class = cls.short_name[:1].isupper() and not cls.short_name.endswith("Tensor")
    return is_class and (cls.package in _TORCH_PACKAGES or bool(_WRAPPER.search(cls.short_name)))


def kept_by(cls: Imported, arguments: Arguments) -> Slots:
    """The attributes of a new instance. An argument whose parameter has no known name is kept by position."""
    if not _keeps_arguments(cls):
        given: Slots = {name: value for name, value in arguments.keywords.items() if _KEPT_KEYWORD.search(name)}
        return given if cls.short_name[:1].isupper() else {}
    names = _PARAMETERS.get(cls.short_name, ())
    given = {**dict(list(enumerate(arguments.positional))[len(names) :]), **arguments.named(names)}
    # A class that the checker cannot see may read a file once and let it go.
    keeps_handles = cls.name in _HOLDERS or cls.package in ("torch", "monai")
    return {
        name: value
        for name, value in given.items()
        if name not in _USED_AT_ONCE and (keeps_handles or not isinstance(value, Handle))
    }


def call(memory: Memory, callee: Imported, arguments: Arguments) -> Value:
    name, first = callee.name, arguments.get(0, "dataset")
    if handle := handles.opened_by(name, arguments):
        return handle
    if name in _RESULTS:
        return Constant(_RESULTS[name])
    if callee.short_name == "cpu_count":
        return Constant(_SOME_CORES)
    if name == "os.sched_getaffinity":
        return sequence(map(Constant, range(_SOME_CORES)))
    if name in ("os.getenv", "os.environ.get"):
        return either([UNKNOWN, arguments.get(1, "default")])
    if name in _FOLDED:
        is_one_list = len(arguments.positional) == 1 and isinstance(first, Collection)
        return operators.fold(_FOLDED[name], containers.elements(first)[0] if is_one_list else arguments.positional)
    if callee.package == "datasets" and callee.short_name.startswith(("load_", "from_")):
        return Instance(Imported("datasets.Dataset"))
    if callee.short_name == "get_context":
        return arguments.get(0, "method")
    if callee.short_name == "random_split":
        return sequence([Instance(Imported("torch.utils.data.Subset"), {"dataset": first})], is_exact=False)
    if name == "functools.partial":
        keywords = Collection(dict(arguments.keywords), True, not arguments.may_have_more)
        return Instance(callee, {"func": first, "args": sequence(arguments.positional[1:]), "keywords": keywords})
    if name in ("copy.copy", "copy.deepcopy"):
        return _copy(first, {} if name == "copy.deepcopy" else None)
    if name == "dataclasses.field":
        return arguments.keywords.get("default", UNKNOWN)
    if name in ("dict", "collections.OrderedDict", "easydict.EasyDict", "omegaconf.OmegaConf.create"):
        mapping = Collection(is_mapping=True, is_exact=not arguments.may_have_more)
        containers.call_method(memory, mapping, "update", arguments)
        return mapping
    if (kept := kept_by(callee, arguments)) or _keeps_arguments(callee):
        return Instance(callee, kept)
    return _call_on_items(callee.short_name if callee.package == "tqdm" else name, arguments)


def _call_on_items(name: str, arguments: Arguments) -> Value:
    items, is_exact = containers.elements(arguments.get(0, "iterable", Collection()))
    if name in ("list", "tuple", "tqdm"):
        return sequence(items, is_exact=is_exact)
    if name in ("set", "sorted", "reversed"):
        return sequence(items, is_exact=False)
    if name == "len" and is_exact:
        return Constant(len(items))
    if name == "enumerate":
        return sequence((sequence([UNKNOWN, item]) for item in items), is_exact=is_exact)
    if name == "zip":
        columns = [containers.elements(column) for column in arguments.positional]
        if all(is_exact for _, is_exact in columns):
            return sequence(map(sequence, zip(*(items for items, _ in columns), strict=False)))
        return sequence([sequence(either(items) for items, _ in columns)], is_exact=False)
    if name == "range":
        ends = [
            operators.fold(lambda *bounds, i=i: next(iter(range(*bounds)[i:]), 0), arguments.positional)
            for i in (0, -1)
        ]
        return sequence([*ends, UNKNOWN], is_exact=False)
    return UNKNOWN


def _copy(value: Value, copies: dict[Value, Value] | None) -> Value:
    """A shallow copy, or with `copies` a deep one."""
    if copies is not None and value in copies:
        return copies[value]
    slots: Slots = {}
    if isinstance(value, Instance):
        copied: Value = Instance(value.cls, slots)
    elif isinstance(value, Collection):
        copied = Collection(slots, value.is_mapping, value.is_exact)
    else:
        return value
    if copies is not None:
        copies[value] = copied
    for key, held in (value.attributes if isinstance(value, Instance) else value.items).items():
        slots[key] = held if copies is None else _copy(held, copies)
    return copied


def call_method(memory: Memory, receiver: Value, name: str, arguments: Arguments) -> Value:
    """A method that the notebook does not define."""
    if isinstance(receiver, Collection):
        return containers.call_method(memory, receiver, name, arguments)
    if isinstance(receiver, Handle):
        if name in ("close", "commit", "abort") and (name == "close" or receiver.kind == "lmdb transaction"):
            memory.store(receiver.state, "closed", Constant(True))
        return handles.result_of(receiver, name, arguments)
    if isinstance(receiver, Constant) and name in ("startswith", "endswith", "lower", "upper", "strip"):
        return operators.fold(getattr(str, name), [receiver, *arguments.positional])
    if name == "open":
        return handles.opened_by_path(arguments, is_surely_a_path=is_a(receiver, "pathlib.Path"))
    if name == "set_transform" and isinstance(receiver, Instance):
        memory.store(receiver.attributes, "transform", arguments.get(0, "transform"))
    if name == "with_transform":
        return Instance(Imported("datasets.Dataset"), {"transform": arguments.get(0, "transform")})
    if isinstance(receiver, Instance) and is_a(receiver, "argparse.ArgumentParser"):
        return _call_parser_method(memory, receiver, name, arguments)
    return UNKNOWN


def _call_parser_method(memory: Memory, parser: Instance, name: str, arguments: Arguments) -> Value:
    if name == "add_argument":
        for flag in arguments.positional:
            if isinstance(flag, Constant):
                option = str(flag.value).lstrip("-").replace("-", "_")
                memory.store(parser.attributes, option, arguments.keywords.get("default", UNKNOWN))
    given, _ = containers.elements(arguments.get(0, "args"))
    defaults = UNKNOWN if given else Instance(Imported("argparse.Namespace"), dict(parser.attributes))
    return {"parse_args": defaults, "parse_known_args": sequence([defaults, UNKNOWN])}.get(name, UNKNOWN)


def is_a(value: Value, class_name: str) -> bool:
    return isinstance(value, Instance) and value.cls == Imported(class_name)
