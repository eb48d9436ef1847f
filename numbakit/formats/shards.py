"""A state dict in several files, with an index that says which holds each key."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from numbakit.formats import pytorch, safetensors, unread
from numbakit.formats.reading import Arrays, Contents, blaming, decoding
from numbakit.formats.state_dicts import layers_among, with_tied


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    with decoding():
        index = json.loads(path.read_bytes())
    unread.check_json(index)
    if not isinstance(index, dict) or "weight_map" not in index:
        raise ValueError('it has no "weight_map", so it is not the index of a sharded state dict')
    with decoding():
        homes = {key: Path(name) for key, name in index["weight_map"].items()}
        metadata = dict(index.get("metadata") or {})
    with contextlib.ExitStack() as stack:
        shards = {home: _arrays_in(path, home, stack) for home in dict.fromkeys(homes.values())}
        arrays = {key: read for shard in shards.values() for key, read in shard.items()}
        for key, home in homes.items():
            if key not in shards[home]:
                raise ValueError(f"its shard {home} lacks {key}")
            arrays[key] = shards[home][key]
        arrays = with_tied(arrays, metadata)
        yield Contents(lambda: layers_among(arrays), lambda: arrays)


def _arrays_in(index: Path, shard: Path, stack: contextlib.ExitStack) -> Arrays:
    if shard.anchor or ".." in shard.parts or not (index.parent / shard).is_file():
        raise ValueError(f"its shard {shard} is not a file in the index's folder")
    reader = safetensors if shard.suffix.lower() == ".safetensors" else pytorch
    with blaming(f"its shard {shard}"):
        return stack.enter_context(reader.opened(index.parent / shard)).arrays()
