"""A user's code: importing it, and naming it by all of its source."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import pathlib
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from drllm_jax.errors import InputError, first_line
from drllm_jax.storage import digest

_imported: dict[str, str] = {}  # each module's digest when it was last imported from here


def load(path: str) -> tuple[Callable[..., Any], str]:
    """The callable `module:name`, and a digest of its module and of the local modules that this imports."""
    try:
        importlib.invalidate_caches()
        modules = _modules(path.partition(":")[0])
        # In a notebook, Python would keep running the code from before an edit.
        if any(_imported.get(name, code) != code for name, code in modules.items()):
            for name in modules:
                sys.modules.pop(name, None)
        _imported.update(modules)
        function = pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        raise InputError(f"cannot import the grader {path!r}: {_cause(error)}") from None
    if not callable(function):
        raise InputError(f"the grader {path!r} is not a function; write it as module:function")
    return function, digest(modules or _definition(function))


def _cause(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = "".join(f"{frame.filename}, line {frame.lineno}: " for frame in frames if _is_local(frame.filename))
    return f"{place}{type(error).__name__}: {first_line(error)}"


def _modules(root: str) -> dict[str, str]:
    """Digests by module name, so that moving the files changes nothing. Nothing is run to find them."""
    found: dict[str, str] = {}
    pending, seen = [root], set()
    while pending:
        name = pending.pop()
        if not name or name in seen or name.partition(".")[0] in ("drllm_jax", "__main__"):
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        spec = _find(name)
        if not spec:
            continue
        if not (spec.has_location and spec.origin):
            if any(map(_is_local, spec.submodule_search_locations or ())):
                found[name] = "a folder without __init__.py"
        elif _is_local(spec.origin) or name.partition(".")[0] == root.partition(".")[0]:
            source = pathlib.Path(spec.origin).read_bytes()
            found[name] = hashlib.sha256(source).hexdigest()
            if spec.origin.endswith(".py"):
                pending += _imports(ast.parse(source, spec.origin), spec.parent or "")
    return found


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    parent, _, child = name.rpartition(".")
    if not parent:
        module = sys.modules.get(name)
        return getattr(module, "__spec__", None) if module else importlib.util.find_spec(name)
    package = _find(parent)
    for folder in (package and package.submodule_search_locations) or ():
        finder = pkgutil.get_importer(folder)
        if finder and (spec := finder.find_spec(f"{parent}.{child}")):
            return spec
    return None


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """All that may be a module's name, inside functions too."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level) if level <= len(package.split(".")) * bool(package):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(ast.Attribute(attr="import_module") | ast.Name("import_module"), [ast.Constant(str(name))]):
                yield name


def _is_local(file: str) -> bool:
    path = pathlib.Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or path.is_relative_to(sysconfig.get_path("stdlib")))


def _definition(function: Any) -> Any:
    """What can be known of a callable that has no file, such as one from a notebook's cell."""
    if isinstance(function, functools.partial):
        return [_definition(function.func), repr(function.args), repr(function.keywords)]
    if inspect.isfunction(function):
        return _definition(function.__code__)
    if inspect.iscode(function):
        constants = [_definition(one) if inspect.iscode(one) else repr(one) for one in function.co_consts]
        return [function.co_code.hex(), function.co_names, constants]
    methods = inspect.getmembers(type(function), inspect.isfunction)
    return [repr(getattr(function, "__dict__", None)), [_definition(method) for _, method in methods]]
