"""Temporarily replaces a function or method with a hook that receives the original."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Original = Callable[..., Any]
Hook = Callable[..., Any]
Item = tuple[str, Callable[[], Any]]
Filter = Callable[[Item], Item | None]


@contextmanager
def hooked(owner: Any, attribute: str, hook: Hook) -> Iterator[None]:
    """Route calls of `owner`'s `attribute` through `hook(original, *arguments)`, inside a `with` block.

    For a method or classmethod the first argument is `self` or `cls`, and `original` is already bound to it.
    """
    defined_on_owner = attribute in vars(owner)
    static = inspect.getattr_static(owner, attribute)
    replacement: Any
    if not inspect.isclass(owner) or isinstance(static, staticmethod):
        original = getattr(owner, attribute)

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        replacement = staticmethod(replacement) if inspect.isclass(owner) else replacement
    else:
        is_classmethod = isinstance(static, classmethod)

        def replacement(receiver: Any, *args: Any, **kwargs: Any) -> Any:
            if not defined_on_owner and (is_classmethod or isinstance(receiver, owner)):
                # What a class inherits depends on the receiver's mixins, so look it up at each call.
                bound = getattr(super(owner, receiver), attribute)
            else:
                bound = static.__get__(None, receiver) if is_classmethod else static.__get__(receiver)
            return hook(bound, receiver, *args, **kwargs)

        replacement = classmethod(replacement) if is_classmethod else replacement
    setattr(owner, attribute, replacement)
    try:
        yield
    finally:
        if defined_on_owner:
            setattr(owner, attribute, static)
        else:
            delattr(owner, attribute)


def signature_mismatch(owner: Any, attribute: str, hook: Hook) -> str | None:
    """Return why the hook can't accept the original's required arguments, or None if it can."""
    static = inspect.getattr_static(owner, attribute)
    signature = inspect.signature(getattr(static, "__func__", static))
    required = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    positional = [None for parameter in required if parameter.kind != parameter.KEYWORD_ONLY]
    keywords = {parameter.name: None for parameter in required if parameter.kind == parameter.KEYWORD_ONLY}
    takes_varargs = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in signature.parameters.values())
    hook_signature = inspect.signature(hook)
    try:
        (hook_signature.bind_partial if takes_varargs else hook_signature.bind)(None, *positional, **keywords)
    except TypeError:
        return f"now takes ({', '.join(signature.parameters)})"
    return None
