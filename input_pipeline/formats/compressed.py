"""Compressed archives and shards. `prepare` makes plain copies of them, and reads those."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from input_pipeline.errors import DamagedFileError, DataError, NotInPlaceError
from input_pipeline.formats import in_place
from input_pipeline.listing import Listing, Scan

_ZIP = b"PK\x03\x04"
_STREAMS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile, RuntimeError)
_PIECE_BYTES = 2**24


def recognises(head: bytes) -> bool:
    """Whether a file that begins with these bytes is zip, gzip, bzip2 or xz."""
    return head.startswith((_ZIP, *_STREAMS))


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Decompresses the files into `scan.scratch`, and lists what the copies hold."""
    if scan.scratch is None:
        raise NotInPlaceError(f"{paths[0]} is compressed, so it cannot be read in a random order.")

    def plain_copy(path: Path) -> Path:
        name = path.stem + (".tar" if path.suffix.lower() in (".zip", ".tgz") else "")
        return scan.copy(path, name, lambda target: _decompress(path, target, scan))

    plain = scan.each(plain_copy, paths)
    inner = in_place.recognise(plain[0])
    if inner is None:
        raise DataError(
            f"{paths[0]} holds no tar archive and no shard. Unpack it to see what it is."
        )
    return inner.scan(plain, scan)


def _decompress(path: Path, target: IO[bytes], scan: Scan) -> None:
    with path.open("rb") as file:
        head, size = file.peek(8), path.stat().st_size

        def report() -> None:
            scan.progress(f"Decompressing {path.name}", file.tell(), size)

        try:
            if head.startswith(_ZIP):
                return _zip_to_tar(file, target, report)
            stream = next((_STREAMS[m](file) for m in _STREAMS if head.startswith(m)), None)
            if stream is None:
                raise EOFError("it is not compressed, as the others are")
            while piece := stream.read(_PIECE_BYTES):
                target.write(piece)
                report()
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Not bz2's word for damage.
                raise
            raise DamagedFileError(path, file.tell(), str(error).rstrip(".")) from error


def _zip_to_tar(file: IO[bytes], target: IO[bytes], report: Callable[[], None]) -> None:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                member = tarfile.TarInfo(entry.filename)
                member.size = entry.file_size
                target.write(member.tobuf(tarfile.GNU_FORMAT))
                with archive.open(entry) as content:
                    shutil.copyfileobj(content, target)
                target.write(bytes(-member.size % tarfile.BLOCKSIZE))
                report()
    target.write(bytes(2 * tarfile.BLOCKSIZE))
