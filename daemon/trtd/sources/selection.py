"""Which of a source's files to take: its models, and all that `models/reader.py` opens for them."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from trtd.base.errors import ConfigError, ModelError, quoted
from trtd.base.names import is_model_file, spellings
from trtd.base.sample_index import MOST_SAMPLES
from trtd.base.text import escape_controls
from trtd.config.decoder import decode
from trtd.config.schema import Sidecar
from trtd.config.sources import Source, names_model
from trtd.config.syntax import parse_toml
from trtd.models import checksums, hints
from trtd.models.checkpoints import repository_cure
from trtd.models.discovery import DEEPEST_FOLDER, SUFFIX
from trtd.models.info import read_info
from trtd.models.sample_folders import is_sample, too_many_samples
from trtd.sources.origin import SourceError

TOKENIZER = "tokenizer.json"  # For samples that are text.
_LONGEST_NAME = 255


def is_safe(name: str) -> bool:
    """Whether a name from a source is a plain path that stays below its folder."""
    parts = name.split("/")
    return (
        escape_controls(name) == name
        and "\n" not in name
        and "\\" not in name
        and len(parts) <= DEEPEST_FOLDER
        and all(part not in ("", ".", "..") for part in parts)
        and all(len(part.encode()) <= _LONGEST_NAME for part in parts)
    )


def _is_visible(name: str) -> bool:
    return "/." not in f"/{name}"


class Choice:
    def __init__(self, source: Source, listed: Collection[str]) -> None:
        self._names = set(filter(is_safe, listed))
        graphs = sorted(filter(is_model_file, listed))
        offered = [name for name in graphs if name in self._names and _is_visible(name)]
        self.models = tuple(filter(source.takes, offered))
        self.unsafe = [ascii(n[:100])[1:-1] for n in graphs if not is_safe(n) and source.takes(n)]
        self.unmatched = [
            pattern
            for pattern in source.include
            if not any(names_model(pattern, name) for name in offered)
        ]
        if not offered:
            cure = repository_cure(source.repository and source.repository[0], self._names)
            cure = cure or "Check that its url names their folder."
            raise SourceError(f"it lists no {SUFFIX} file. {cure}")
        if not self.models:
            raise SourceError(f"include and ignore leave no model. It has {quoted(offered)}.")

    def gather(self, fetch: Callable[[str], Path], root: Path) -> None:
        """Call `fetch` for each file. `root` is where they will be read from."""
        # Sidecars first, so that samples are refused before anything large is downloaded.
        wanted = []
        for model in map(Path, self.models):
            sidecar = self._find(model.with_suffix(".toml"))
            data = list(_data_files(fetch(sidecar), root, model)) if sidecar else []
            wanted.append((model, data, [n for path in data for n in self._samples(model, path)]))
        for model, data, samples in wanted:
            graph, checked = fetch(str(model)), [str(model), *samples]
            for path, size in _external_data(graph, model):
                checked.append(name := self._needed(model, path))
                if fetch(name).stat().st_size < size:
                    raise SourceError(f'"{name}" is too short for "{model}". Upload both again.')
            for name in (*checked, *self._beside(model)):
                fetch(name)
            for name in self._present(Path(f"{n}{checksums.SUFFIX}") for n in (*checked, *data)):
                for listed in self._listed_in(fetch(name), Path(name).parent):
                    fetch(listed)

    def _beside(self, model: Path) -> Iterator[str]:
        for name in (*hints.FILES, TOKENIZER):
            yield from self._present(folder / name for folder in hints.folders_of(model))
        yield from self._present(hints.encoders_of(model))[:1]
        yield from self._present([Path(f"{model}.toml")])  # The reader says that it is misnamed.

    def _listed_in(self, file: Path, folder: Path) -> Iterator[str]:
        for name in filter(None, checksums.parse(_start_of(file))):
            yield from self._present(checksums.readings(folder, name))[:1]

    def _samples(self, model: Path, path: Path) -> list[str]:
        """A file, or the samples in a folder."""
        folders = tuple(f"{name}/" for name in spellings(str(path))) if path.parts else ("",)
        members = [name for name in self._names if name.startswith(folders) and _is_visible(name)]
        samples = sorted(filter(is_sample, members))
        if len(samples) > MOST_SAMPLES:
            raise SourceError(f'for "{model}", {too_many_samples(str(path))}')
        # With any one file, the folder exists, and the reader says that it holds no samples.
        return samples or sorted(members)[:1] or [self._needed(model, path)]

    def _needed(self, model: Path, path: Path) -> str:
        if not (name := self._find(path)):
            raise SourceError(
                f'"{model}" needs "{str(path)[:200]}", which is not there. '
                "Upload that file, or add the model to the source's ignore."
            )
        return name

    def _present(self, paths: Iterable[Path]) -> list[str]:
        return list(filter(None, map(self._find, paths)))

    def _find(self, path: Path) -> str | None:
        return next((name for name in spellings(str(path)) if name in self._names), None)


# A graph or sidecar that is invalid, or that names a file outside the source, is taken as it is.
# Its slot then fails with the reader's message, and holds up no other model.


def _external_data(graph: Path, model: Path) -> Iterator[tuple[Path, int]]:
    with contextlib.suppress(ModelError), graph.open("rb") as file:
        for location, size in read_info(file).external.items():
            if is_safe(str(Path(location))):
                yield model.parent / location, size


def _data_files(sidecar: Path, root: Path, model: Path) -> Iterator[Path]:
    with contextlib.suppress(ConfigError):
        table = parse_toml(_start_of(sidecar), sidecar.name)
        for path in decode(table, Sidecar, sidecar.name, root / model.parent).build.data_files():
            if is_safe(name := os.path.relpath(path, root)) or name == ".":
                yield Path(name)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(hints.LARGEST_FILE)
