"""Decodes a prepared dataset's training images into squares, in parts that survive an interruption.

Until the table is written, `decoded/parts` holds the rows of each part that is safely on disk.
"""

import contextlib
import functools
import io
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import BadImageError, DataError
from input_pipeline.images import decoding, pictures
from input_pipeline.images.colors import Colors
from input_pipeline.images.pictures import Decoder
from input_pipeline.images.resizing import Filter, resize
from input_pipeline.loading import reading, square_store
from input_pipeline.loading.square_store import FOLDER, PIXELS, TABLE, Squares
from input_pipeline.manifest import Split
from input_pipeline.parallel import Progress, in_parallel
from rn50.store import LockedError, Store
from rn50.text import in_units

_PART_IMAGES = 1024
_PARTS = "parts"


def write(
    dataset: Path, split: Split, side: int, colors: Colors, cores: int, progress: Progress
) -> Squares:
    """Adds the squares of `split` to its dataset's folder. Finished ones are checked whole."""
    folder = dataset / FOLDER
    if (folder / TABLE).exists():
        squares = Squares.open(folder, split)
        if squares.side != side:
            raise _another_side(folder, squares.side)
        squares.verify(progress=progress)
        return squares
    parts = folder / _PARTS / str(side)
    if begun := [path for path in parts.parent.glob("[0-9]*") if path != parts]:
        raise _another_side(folder, int(begun[0].name))
    parts.mkdir(parents=True, exist_ok=True)
    with locked(parts.parent, dataset):
        write_part = functools.partial(_write_part, split, side, colors, Store(folder), parts)
        starts = range(0, len(split), _PART_IMAGES)
        rows = np.concatenate(list(in_parallel(write_part, starts, "Decoding", progress, cores)))
        np.savez(
            table := io.BytesIO(),
            format_version=square_store.FORMAT_VERSION,
            side=side,
            signature=square_store.signature(split),
            rows=rows,
        )
        Store(folder, parts).write(TABLE, table.getvalue())
    shutil.rmtree(parts.parent, ignore_errors=True)
    return Squares.open(folder, split)


def locked(folder: Path, output: Path) -> contextlib.AbstractContextManager[object]:
    """Locks a folder of unfinished work, so that no other process writes `output` meanwhile."""
    try:
        return Store(folder).lock("lock") or contextlib.nullcontext()
    except LockedError:
        raise DataError(f"Another rn50 prepare is writing {output}. Wait for it.") from None


def require_room(output: Path, images: int, side: int, original_bytes: int) -> str:
    """Returns a sentence on the space that `output` needs, or raises `DataError` if it lacks it."""
    square_bytes = images * 3 * side**2
    # By blocks, since the parts of an unfinished store have holes between them.
    kept = (*output.glob("*.tfrecord-*"), *output.glob(f"{square_store.FOLDER}/*"))
    written = sum(512 * path.stat().st_blocks for path in kept)
    needed, free = max(0, square_bytes + original_bytes - written), shutil.disk_usage(output).free
    account = (
        f"{images:,} squares of {side} px take {in_units(square_bytes)}, and the originals about "
        f"{in_units(original_bytes)}. That needs {in_units(needed)} more of disk, and {output} has "
        f"{in_units(free)} free."
    )
    if needed > free:
        raise DataError(f"{account} Make room, lower --decoded_side, or choose another --output.")
    return account


def _another_side(folder: Path, side: int) -> DataError:
    return DataError(
        f"{folder} holds squares of {side} px. Use --decoded_side={side}, or delete that folder."
    )


def _write_part(
    split: Split, side: int, colors: Colors, folder: Store, parts: Path, start: int
) -> NDArray[np.void]:
    receipt = parts / str(start)
    if receipt.exists():
        return np.fromfile(receipt, square_store.ROW)
    rows = np.zeros(min(_PART_IMAGES, len(split) - start), square_store.ROW)
    with folder.writing_part(PIXELS, start * 3 * side**2) as file:
        for chunk in reading.chunks(np.arange(len(rows))):
            squares = np.zeros((len(chunk), side, side, 3), np.uint8)
            with reading.to_decode(split, start + chunk) as contents:
                for n, image in decoding.whole(contents, False, colors):
                    if not isinstance(image, BadImageError):  # A bad one stays black, of size 0.
                        resize(image, squares[n], Filter.LANCZOS)
                        rows[chunk[n]] = image.shape[:2], _orientation(contents[n]), 0
            rows["checksum"][chunk] = square_store.checksums(squares)
            file.write(squares.data)
    Store(parts).write(receipt.name, rows.tobytes())
    return rows


def _orientation(content: bytes | BadImageError) -> int:
    """How decoding the image upright would turn it. Only Pillow's decoding turns anything."""
    with contextlib.suppress(BadImageError):
        if (picture := pictures.look(content, upright=True)).decoder == Decoder.PILLOW:
            with pictures.opened(picture.content) as image:
                return found if 1 <= (found := pictures.orientation(image)) <= 8 else 1
    return 1
