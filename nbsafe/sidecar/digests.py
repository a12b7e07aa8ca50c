"""A checksum of everything in a value, to tell later whether it has changed.

The C pickler goes through the builtin containers, which makes a million rows quick. Every other object is taken apart
here, so that none of the user's own `__getstate__` or `__reduce__` runs.
"""

from __future__ import annotations

import pickle
import sys
import time
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_a, is_array, is_tensor
from nbsafe.graph import edges, kinds, memory

# Their objects belong to the process, and change as it runs whatever the notebook does.
_NOT_ENTERED = frozenset(
    {"logging", "threading", "_thread", "weakref", "multiprocessing", "asyncio", "IPython", "ipykernel", "nbsafe"}
    | {"typing", "abc", "_abc", "tqdm", "matplotlib", "traitlets"}
)
_MOST_BYTES_WITHOUT_MEMO, _MOST_MAPPED_BYTES = 200_000_000, 50_000_000


@dataclass
class Digest:
    """What was seen of one value."""

    content: int = 0
    # What merely using the value changes: the random generators inside it, and a tokenizer's padding.
    use: int = 0
    size: int = 0
    seconds: float = 0.0
    # Whether it has a part that cannot be looked into, such as an open file.
    is_blind: bool = False
    # The notebook's functions and classes that it holds. Only a running cell keeps this list.
    code: list[Any] = field(default_factory=list)


def of(value: object) -> Digest:
    """Return a value's digest. Digests can be compared only within one process."""
    started = time.perf_counter()
    try:
        digest = _Digester(value, has_memo=False).run()
    except (ValueError, RecursionError, OverflowError):  # A list holds itself, or many hold the same long list.
        try:
            digest = _Digester(value, has_memo=True).run()
        except RecursionError:
            digest = Digest(id(value), is_blind=True)
    digest.seconds = time.perf_counter() - started
    return digest


class _Digester(pickle.Pickler):
    """A pickler that is its own file, and sums up what is written to it."""

    def __init__(self, value: object, *, has_memo: bool) -> None:
        super().__init__(self, protocol=5)
        self.fast = not has_memo
        self._value, self._digest, self._written = value, Digest(), 0
        # Each object is held, so that its id is not used again.
        self._seen: dict[int, tuple[int, object]] = {}
        self._is_record: dict[int, bool] = {}

    def run(self) -> Digest:
        self.dump(self._value)
        self._digest.size += self._written
        self._seen.clear()
        self._value = None
        return self._digest

    def write(self, data: Any) -> None:
        content = pickle.PickleBuffer(data).raw()
        self._digest.content = hash((self._digest.content, memory.checksum(content)))
        self._written += content.nbytes
        if self.fast and self._written > _MOST_BYTES_WITHOUT_MEMO:
            raise OverflowError

    def reducer_override(self, obj: Any) -> Any:
        if obj is tuple:
            return NotImplemented
        if id(obj) in self._seen:
            return tuple, (self._seen[id(obj)][0],)
        self._seen[id(obj)] = len(self._seen), obj
        if self._is_record.get(id(type(obj))):
            return tuple, (obj.__dict__,)
        # A sidecar renames the lambdas that it holds, which is no change to their owner.
        name = obj.__code__.co_qualname if type(obj) is types.FunctionType else introspect.qualified_name(obj)
        home = obj.__module__ if type(obj) is types.BuiltinFunctionType else introspect.module_name(obj)
        return tuple, ("__main__" if str(home) in origins.notebook.sidecar_modules else home, name, self._parts(obj))

    def _parts(self, obj: Any) -> object:
        cls, package = type(obj), introspect.package_name(obj)
        if introspect.is_definition(obj):
            return self._parts_of_code(obj)
        if kinds.is_from(cls, "nbsafe.tools.frozen."):  # It never changes, but its name may be given to other data.
            self._digest.size += sys.maxsize
            return id(obj)
        if kinds.is_from(cls, "nbsafe.tools.cache."):
            return obj.__wrapped__
        if is_a(obj, types.ModuleType) or package in _NOT_ENTERED or id(obj) in kinds.of_the_process(cls):
            return id(obj)
        if kinds.is_a_value(obj) or introspect.is_scalar(obj) or cls is types.BuiltinFunctionType:
            return repr(obj)
        if (numbers := self._numbers(obj)) is not None:
            return numbers
        if kinds.is_generator(obj):
            return self._unless_held(obj, kinds.generator_state(obj))
        if "tokenizers.Tokenizer" in kinds.lineage(cls):
            return self._parts_of_a_tokenizer(obj)
        is_users = origins.is_users_code(cls)
        if introspect.is_compiled(cls) and not is_users and not introspect.functions_in(obj):
            return self._as_pickled(obj)
        if origins.is_notebook_code(cls) and id(cls) not in self._is_record:
            self._digest.code.append(cls)
        # A million objects of one plain class should not each go through all of the above.
        self._is_record[id(cls)] = is_users and _holds_only_a_dict(cls)
        if self._is_record[id(cls)]:
            return obj.__dict__
        held = {name: part for _, name, part in _attributes(obj) if not kinds.is_private_cache(obj, name)}
        if kinds.is_from(cls, "transformers.tokenization_utils_base.PreTrainedTokenizerBase"):
            held.pop("deprecation_warnings", None)  # It notes there which advice it has printed.
        return held, [(label, item) for _, label, item in edges.contents(obj, None)[0]]

    def _unless_held(self, obj: object, state: object) -> object:
        """Count a state that use changes as content only if the name stands for this very object."""
        self._digest.use = hash((self._digest.use, state))
        return state if obj is self._value else None

    def _parts_of_a_tokenizer(self, tokenizer: Any) -> object:
        try:
            settings, _, rest = tokenizer.to_str().partition('"added_tokens"')
        except Exception:  # One of its steps is written in Python.
            self._digest.is_blind = True
            return tokenizer.get_vocab_size()
        return self._unless_held(tokenizer, settings), rest

    def _as_pickled(self, obj: Any) -> object:
        """Return what a compiled class says that its object consists of."""
        try:
            reduced = obj.__reduce_ex__(5)
            return (
                reduced if isinstance(reduced, str) else [*reduced[1:3], *(list(each or ()) for each in reduced[3:5])]
            )
        except Exception:
            self._digest.is_blind = True
            return id(obj)

    def _parts_of_code(self, code: Any) -> object:
        """Return a definition's parts. One that has a name of its own counts only when that name is looked at."""
        if not origins.is_notebook_code(code):
            return (hash(code.__code__), dict(introspect.closure(code))) if type(code) is types.FunctionType else None
        self._digest.code.append(code)
        if code is not self._value and origins.notebook.namespace.get(introspect.qualified_name(code)) is code:
            return None
        if is_a(code, type):
            # The function behind deferred annotations holds the class's namespace, where Python keeps its notes.
            members = {name: each for name, each in introspect.members(code).items() if "__annotate" not in name}
            return members, introspect.mro(code)[1:]
        signature = introspect.code_signature(code.__code__)
        return signature, code.__defaults__, code.__kwdefaults__, dict(introspect.closure(code)), vars(code)

    def _numbers(self, obj: Any) -> object:
        """Return what stands for an array, a tensor or a table. It is None for anything else."""
        pandas = sys.modules.get("pandas")
        if is_array(obj):
            array = memory.plain_view(obj)
            if array.dtype.hasobject:
                return array.shape, array.tolist()
            # Reading a large mapped file could take hours.
            mapping, file = memory.mapping_under(obj)
            may_be_edited = array.flags.writeable and self._digest.size + array.nbytes < _MOST_MAPPED_BYTES
            is_read = array.nbytes and (mapping is None or may_be_edited)
            checksum = self._of_memory(array.ravel().view("uint8")) if is_read else str(file)
            return array.shape, array.dtype.str, checksum, introspect.instance_dict(obj).get("_mask")
        if is_tensor(obj):
            with memory.without_tensor_hooks():
                if not memory.has_own_storage(obj) or memory.may_be_mapped(obj.untyped_storage()):
                    return tuple(obj.shape) if not obj.is_nested else None, obj.is_inference() or obj._version
                flat = obj.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
                storage, start = flat.untyped_storage(), flat.storage_offset() * flat.element_size()
                checksum = self._of_memory(memory.bytes_at(storage.data_ptr(), storage.nbytes())[start:][: flat.nbytes])
                return tuple(obj.shape), str(obj.dtype), obj.requires_grad, checksum
        if pandas and is_a(obj, pandas.DataFrame):  # A look may rearrange its blocks, and leaves the columns alone.
            return obj.index, [(label, column.array) for label, column in obj.items()]
        if pandas and is_a(obj, pandas.Series):
            return obj.index, obj.name, obj.array
        if pandas and is_a(obj, pandas.Index):
            return list(obj.names), repr(obj) if is_a(obj, pandas.RangeIndex) else obj.to_numpy()
        if kinds.is_from(type(obj), "datasets.arrow_dataset.Dataset"):  # Its rows are in mapped files.
            return obj._fingerprint, obj.format
        return None

    def _of_memory(self, content: Any) -> int:
        self._digest.size += content.nbytes
        return memory.checksum(memoryview(content))


def _attributes(obj: object) -> Iterator[edges.Edge]:
    """Yield an object's attributes. The parts of a method have no names, and get their places."""
    for place, (step, name, part) in enumerate(edges.attributes(obj)):
        yield step, place if name is None else name, part


def _holds_only_a_dict(cls: type) -> bool:
    bases = introspect.mro(cls)[:-1]
    return all(origins.is_users_code(base) for base in bases) and not any(
        name in introspect.class_dict(base) for base in bases for name in ("__slots__", "__getattribute__")
    )
