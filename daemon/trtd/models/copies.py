"""This host's copy of a source. Only the child in `sources` writes one.

state_dir/downloads/NAME/current -> RANDOM/    renamed into place
                         RANDOM/files/         one whole revision
                         RANDOM/record.json
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from trtd.config.schema import Config
from trtd.config.sources import Source

CURRENT, FILES, RECORD = "current", "files", "record.json"


class CopiedFile(Struct, frozen=True):
    version: str  # The source's own name for its content.
    size: int
    mtime_ns: int  # Of the copy, which is downloaded again if it was changed here.


class CopyRecord(Struct, frozen=True):
    url: str
    revision: str
    models: tuple[str, ...]
    files: dict[str, CopiedFile]
    format: int = 1


@dataclass(frozen=True)
class Copy:
    folder: Path

    @classmethod
    def of(cls, config: Config, name: str) -> "Copy":
        return cls(config.downloads_dir / name)

    @property
    def files(self) -> Path:
        return self.folder / CURRENT / FILES

    def record(self) -> CopyRecord | None:
        try:
            content = (self.folder / CURRENT / RECORD).read_bytes()
            return msgspec.json.decode(content, type=CopyRecord)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    def record_for(self, source: Source) -> CopyRecord | None:
        """With the models that are still wanted. A copy of another URL is not this source's."""
        if not (record := self.record()) or record.url != source.url:
            return None
        models = tuple(filter(source.takes, record.models))
        return msgspec.structs.replace(record, models=models) if models else None
