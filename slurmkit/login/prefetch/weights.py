"""Whether weight files are whole, told from their headers. No tensor is read and nothing is unpickled."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from slurmkit.login.prefetch.selection import is_index, is_weights, shards_of

_LONGEST_HEADER_BYTES = 100_000_000  # The format's own limit.


def tensor_names(path: Path) -> set[str]:
    """The tensors of a safetensors file whose header accounts for its every byte."""
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(header_bytes) if header_bytes <= _LONGEST_HEADER_BYTES else b"")
            header.pop("__metadata__", None)
            end = 8 + header_bytes + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"{path.name} has no safetensors header") from None
    if end != size_bytes:
        raise ValueError(f"{path.name} has {size_bytes:,} bytes, and its header describes {end:,}")
    return set(header)


def _check_other(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(40)
    if not start or start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path.name} holds no weights: it is empty, or a Git LFS pointer")
    if start.startswith(b"PK") and not zipfile.is_zipfile(path):  # torch.save puts its directory last.
        raise ValueError(f"{path.name} is cut short")


def prove_weights(paths: Mapping[str, Path]) -> list[str]:
    shards = [name for name in paths if is_weights(name) and not is_index(name)]
    tensors = {name: tensor_names(paths[name]) for name in shards if name.endswith(".safetensors")}
    for name in set(shards) - tensors.keys():
        _check_other(paths[name])
    for name in filter(is_index, paths):
        index = json.loads(paths[name].read_bytes())
        wanted = shards_of(name, index)
        if absent := wanted - paths.keys():
            raise ValueError(f"{name} needs {min(absent)}, which is left out or not in the repository")
        held = {tensor for shard in wanted for tensor in tensors.get(shard, ())}
        if held and (absent := index["weight_map"].keys() - held):
            raise ValueError(f"{name} lists the tensor {min(absent)}, which no shard holds")
    counted = f" ({sum(map(len, tensors.values())):,} tensors)" if tensors else ""
    return [f"{len(shards)} weight file{'s' * (len(shards) > 1)}{counted}"] if shards else []
