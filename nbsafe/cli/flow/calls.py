"""What a call does, by the kind of thing that is called."""

from __future__ import annotations

import abc
import ast

from nbsafe.cli.flow import containers, library
from nbsafe.cli.flow.objects import Objects
from nbsafe.cli.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Imported,
    Instance,
    Method,
    Super,
    Value,
    either,
    options,
    text_of,
)
from nbsafe.cli.results import Place

LOADER_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")
# These take a loader without starting its workers.
_ONLY_LOOK = frozenset(
    [
        "len",
        "print",
        "display",
        "type",
        "isinstance",
        "repr",
        "str",
        "id",
        "dir",
        "vars",
        "help",
        "append",
        "format",
        "check",
    ]
)
_SHELL = Imported("get_ipython()")
_EXTENSION_MAGICS = {f"{verb}_extension": f"{verb}_ext" for verb in ("load", "reload", "unload")}


class Calls(Objects):
    @abc.abstractmethod
    def run_magic(self, name: str, line: str, place: Place) -> None: ...

    def call(self, callee: Value, arguments: Arguments) -> Value:
        return either([self._call(option, arguments) for option in options(callee)])

    def _call(self, callee: Value, arguments: Arguments) -> Value:
        match callee:
            case Function():
                return self.call_function(callee, arguments)
            case Class():
                return self.instantiate(callee, arguments)
            case Method(function=Function() as function):
                return self.call_function(function, arguments.after(callee.receiver))
            case Method():
                return self._call_library_method(callee.receiver, callee.name, arguments)
            case Imported():
                return self._call_imported(callee, arguments)
            case Instance(attributes={"func": func, "args": args, "keywords": Collection() as keywords}):
                joined = arguments.after(*containers.elements(args)[0])
                joined.keywords = keywords.items | arguments.keywords
                return self.call(func, joined)
            case Instance(cls=Class() as cls) if cls.member("__call__"):
                return self.call_own_method(callee, "__call__", arguments)
        self._hand_over("", arguments)
        return UNKNOWN

    def _call_library_method(self, receiver: Value, name: str, arguments: Arguments) -> Value:
        if isinstance(receiver, Super) and name == "__init__":
            self.initialise_by_library(receiver.instance, receiver.after.library_bases, arguments)
        elif isinstance(receiver, Super) and name == "__iter__":
            self.loaders.use(receiver.instance)
        elif name == "__iter__":
            self.loaders.use(receiver)
        elif name == "save_hyperparameters" and self.stack:
            given = {key: value for key, value in self.stack[-1].names.items() if value is not receiver}
            self.set_attribute(receiver, "hparams", Collection(given, is_mapping=True, is_exact=False))
        elif not isinstance(receiver, Collection):
            self._hand_over(name, arguments)
        return library.call_method(self.memory, receiver, name, arguments)

    def _call_imported(self, callee: Imported, arguments: Arguments) -> Value:
        name, first, second = callee.short_name, arguments.get(0, ""), arguments.get(1, "")
        if name == "get_ipython":
            return _SHELL
        if callee.package == _SHELL.name:
            self._call_shell(name, text_of(first), text_of(second), arguments.place)
        elif library.is_loader_class(callee):
            loader = Instance(callee)
            self.loaders.build(loader, arguments)
            return loader
        elif name == "__init__" and isinstance(first, Instance):
            rest = Arguments(arguments.place, arguments.positional[1:], arguments.keywords, arguments.may_have_more)
            self.initialise_by_library(first, [Imported(callee.name.removesuffix(".__init__"))], rest)
        elif name == "set_start_method":
            self.loaders.start_method = arguments.get(0, "method")
        elif name == "get_start_method":
            return self.loaders.start_method
        elif callee.name == "super":
            return self._super()
        elif callee.name in ("getattr", "hasattr", "setattr") and text_of(second):
            return self._reflect(name, first, text_of(second), arguments)
        elif callee.name in ("vars", "dataclasses.asdict"):
            return self.attribute(first, "__dict__", arguments.place)
        elif name == "namedtuple":
            return self._named_tuple(text_of(first), second, arguments.place)
        else:
            self._hand_over(name, arguments)
            return library.call(self.memory, callee, arguments)
        return UNKNOWN

    def _call_shell(self, method: str, first: str, second: str, place: Place) -> None:
        if method == "run_line_magic":
            self.run_magic(first, second, place)
        elif method == "magic":
            name, _, line = first.lstrip("%").partition(" ")
            self.run_magic(name, line, place)
        elif method in _EXTENSION_MAGICS:
            self.run_magic(_EXTENSION_MAGICS[method], first, place)

    def _super(self) -> Value:
        if self.stack and (function := self.stack[-1].function) and function.owner:
            instance = next(iter(self.stack[-1].names.values()), None)
            if isinstance(instance, Instance):
                return Super(instance, function.owner)
        return UNKNOWN

    def _reflect(self, builtin: str, owner: Value, name: str, arguments: Arguments) -> Value:
        if builtin == "setattr":
            self.set_attribute(owner, name, arguments.get(2, ""))
            return NONE
        found = self.attribute(owner, name, arguments.place)
        if builtin == "getattr":
            return found
        return UNKNOWN if isinstance(found, (Method, Imported)) else Constant(True)

    def _named_tuple(self, name: str, fields: Value, place: Place) -> Class:
        names = text_of(fields).replace(",", " ").split() or [*map(text_of, containers.elements(fields)[0])]
        return Class(name, place, ast.Pass(), bool(self.stack), [], {}, names)

    def _hand_over(self, callee_name: str, arguments: Arguments) -> None:
        if callee_name in _ONLY_LOOK:
            return
        for value in arguments.values:
            self.loaders.hand_over(value)
            if callee_name in ("fit", "validate", "test", "predict"):
                for loader in self.run_loader_hooks(value, arguments.place):
                    self.loaders.hand_over(loader)

    def run_loader_hooks(self, module: Value, place: Place) -> list[Value]:
        """Ask a Lightning module or data module for its loaders, as a trainer would."""
        if not (isinstance(module, Instance) and isinstance(module.cls, Class)):
            return []
        hooks = [name for name in LOADER_HOOKS if module.cls.member(name)]
        if hooks:
            self.call_own_method(module, "prepare_data", Arguments(place))
            self.call_own_method(module, "setup", Arguments(place, [UNKNOWN]))
        return [self.call_own_method(module, name, Arguments(place)) for name in hooks]
