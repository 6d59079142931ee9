"""Polymorphic settings, discriminated by their `kind` field. Defining a subclass registers it."""

import importlib
import runpy
from pathlib import Path
from typing import Any, ClassVar, get_args

from tfds_thz.errors import InputError
from thz_jax.structures.schema import Schema


class Plugin(Schema):
    """The base class of pluggable settings, both built-in and user-defined.

    Each direct subclass defines a family, such as the detectors, with its own registry. A subclass of that is
    registered under the default value of its `kind`, which must be unique in the family.
    """

    kind: str
    family: ClassVar[str]
    """The family's name in error messages."""
    _registry: ClassVar[dict[str, type["Plugin"]]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if Plugin in cls.__bases__:
            cls._registry = {}
        kind_field = cls.model_fields["kind"]
        if kind_field.is_required():  # an abstract class
            return
        for kind in get_args(kind_field.annotation) or (kind_field.default,):
            registered = cls._registry.get(kind)
            # A user's class may be redefined under the same name, because a file or notebook cell can run twice.
            if registered and (registered.__name__ != cls.__name__ or registered.__module__.startswith("thz_jax.")):
                raise InputError(
                    f"the {cls.family} kind {kind!r} is already registered by {registered.__name__}. "
                    f'Give {cls.__name__} a unique kind, for example: kind: Literal["mine"] = "mine"'
                )
            cls._registry[kind] = cls

    @classmethod
    def resolve_kind(cls, value: Any) -> Any:
        """Validates a dict of fields as the class that is registered for its "kind". Returns other values unchanged."""
        if not isinstance(value, dict):
            return value
        kind = value.get("kind")
        if kind not in cls._registry:
            raise InputError(
                f"the {cls.family} kind {kind!r} is not one of {', '.join(cls._registry)}. For a custom kind, pass "
                "the file or module that defines it as --plugin=FILE_OR_MODULE, or import that module first."
            )
        return cls._registry[kind].model_validate(value)


def load_plugin(file_or_module: str) -> None:
    """Runs a `.py` file or imports a module, which registers the `Plugin` subclasses that it defines.

    Raises:
      InputError: the plug-in is missing or raises an exception.
    """
    path = Path(file_or_module).expanduser()
    try:
        if path.suffix == ".py":
            runpy.run_path(str(path))
        else:
            importlib.import_module(file_or_module)
    except Exception as error:  # user code can raise any exception
        raise InputError(f"the plug-in {file_or_module} failed: {type(error).__name__}: {error}") from None
