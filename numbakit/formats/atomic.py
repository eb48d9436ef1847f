"""Writing a file so that a reader, or a crash, sees the old one or the new one."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        raise FileExistsError(f"path = {str(path)!r} exists, and is not a regular file")
    # `tempfile` would make it private to its owner, whatever the umask says.
    draft = target.with_name(f".numbakit-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        error.filename = str(path)  # the caller has never heard of the draft
        raise
    finally:
        if draft.exists():
            draft.unlink()
