"""Recognises other libraries' objects by name: a library may be missing, and Lightning comes under two."""

from typing import Any


def class_names(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def is_a(value: Any, class_name: str) -> bool:
    return class_name in class_names(value)
