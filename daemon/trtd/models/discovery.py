"""Lists the models under `models_dir` and of each source, and says what could not be seen."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from trtd.base.disk import stop_if_abandoned
from trtd.base.names import composed, is_model_file
from trtd.base.patterns import matches
from trtd.base.text import printable
from trtd.config.layers import alias_for
from trtd.config.schema import NAME, Config
from trtd.models.access import AllowedPaths, mounts, outside
from trtd.models.checkpoints import export_cure, is_checkpoint
from trtd.models.copies import Copy

SUFFIX = ".onnx"
DEEPEST_FOLDER = 64
# Folders that link to each other can be reached in more ways than could ever be walked.
MOST_LINKS_TO_A_FOLDER = 16
# A sidecar, a checksum file or external data, by the names that these usually have.
_COMPANION = re.compile(r"(?P<stem>.+?)(\.toml|\.data|\.onnx[._]data|\.onnx(?=\.))(\.sha256)?")


@dataclass(frozen=True)
class ModelFile:
    name: str  # What its slots are called: its alias, if it has one.
    file: str  # Its path under `models_dir`, or its source's name and its path there.
    refusal: str | None = None
    source: str | None = None

    def path(self, config: Config) -> Path:
        if self.source:
            return Copy.of(config, self.source).files / self.file.partition("/")[2]
        return config.models_dir / self.file

    @property
    def stem(self) -> str:
        return self.file[: -len(SUFFIX)]


@dataclass
class Listing:
    models: dict[str, ModelFile] = field(default_factory=dict)
    # Folders whose content is unknown, with the reason. `models_dir` itself is "".
    unseen: dict[str, str] = field(default_factory=dict)
    mounts: frozenset[str] = frozenset()
    folders: dict[str, str] = field(default_factory=dict)  # Those walked, by their real paths.
    export_cure: str | None = None  # If it has a checkpoint in place of any model.

    @property
    def has_local_models(self) -> bool:
        return not all(found.source for found in self.models.values())

    def why_unseen(self, file: str) -> str | None:
        return next((why for folder, why in self.unseen.items() if is_under(file, folder)), None)


def no_models(config: Config, listing: Listing) -> str:
    return f"No models in {config.models_dir}. {listing.export_cure or 'Put .onnx files there.'}"


def not_fetched(source: str) -> str:
    return f'The source "{source}" has not been fetched yet.'


def is_under(file: str, folder: str) -> bool:
    return not folder or file.startswith(folder + "/")


def find_models(config: Config) -> Listing:
    walk = _Walk(config, AllowedPaths.of(config))
    walk.folder("", (os.path.realpath(config.models_dir),))
    by_name = defaultdict(list)
    for file in walk.files:
        name = alias_for(config, file[: -len(SUFFIX)])
        by_name[name].append(ModelFile(name, file))
    for source in config.sources:
        if not (record := Copy.of(config, source.name).record_for(source)):
            walk.lose(source.name, not_fetched(source.name))
        for file in (f"{source.name}/{model}" for model in (record.models if record else ())):
            name = alias_for(config, file[: -len(SUFFIX)])
            by_name[name].append(ModelFile(name, file, source=source.name))
    models = (found for rivals in by_name.values() for found in _settle_names(rivals))
    named = {found.name: _unless_shadowing(found, by_name) for found in models}
    cure = None
    if walk.checkpoints and not named:
        cure = printable(f'"{(first := min(walk.checkpoints))}" is not ONNX. ')
        cure += printable(export_cure(config.models_dir / first))
    return Listing(named, walk.unseen, frozenset(walk.mounts), walk.folders, cure)


def copied_models(config: Config) -> frozenset[str]:
    """The models in this host's copies, even of sources that are no longer configured."""
    return frozenset(
        alias_for(config, f"{folder.name}/{model[: -len(SUFFIX)]}")
        for folder in config.downloads_dir.glob("*")
        if (record := Copy(folder).record())
        for model in record.models
    )


def find_arrival(config: Config, listing: Listing, real_path: str) -> ModelFile | None:
    """What the next walk will make of one file, where that is certain without a walk."""
    real_folder, base = os.path.split(real_path)
    if real_folder not in listing.folders or base.startswith(".") or not is_model_file(base):
        return None
    file = os.path.join(listing.folders[real_folder], base)
    name = alias_for(config, file[: -len(SUFFIX)])
    found = ModelFile(name, file)
    is_plain = "@" not in name and printable(name) == name
    if is_plain and listing.models.get(name, found) == found and _is_included(config, file):
        return found if os.path.isfile(real_path) else None
    return None


def _has_slots_below(config: Config, folder: str) -> bool:
    return any(os.path.isdir(config.engines_dir / target / folder) for target in config.targets)


def _is_a_models_own(link: Path) -> bool:
    """Of a link that leads nowhere. A suffix does not settle that: `llama-3.1` has one."""
    if is_model_file(link.name):
        return is_model_file(os.path.realpath(link))
    companion = _COMPANION.fullmatch(link.name)
    return bool(companion and os.path.lexists(link.with_name(companion["stem"] + SUFFIX)))


def _is_included(config: Config, file: str) -> bool:
    names = (file, file[: -len(SUFFIX)])
    wanted = any(_matches_any(name, config.watch.include) for name in names)
    return wanted and not any(_matches_any(name, config.watch.ignore) for name in names)


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(matches(composed(name), composed(pattern)) for pattern in patterns)


def _settle_names(rivals: list[ModelFile]) -> list[ModelFile]:
    """The plainest file keeps a contested name, so that a new file cannot take its slots."""
    first, *others = sorted(rivals, key=lambda f: (f.file != f.name + SUFFIX, f.file))
    if printable(first.name) != first.name:
        refusal = "its name is not UTF-8. Rename it."
        return [replace(f, name=printable(f.file), refusal=refusal) for f in rivals]
    rival = f"{first.file} in models_dir" if any(f.source for f in others) else first.file
    rival = f'{first.file} from the source "{first.source}"' if first.source else rival
    refusal = f'it would share the name "{first.name}" with {rival}. Rename one of them.'
    return [first, *(replace(f, name=f.file, refusal=refusal) for f in others)]


def _unless_shadowing(found: ModelFile, names: Container[str]) -> ModelFile:
    """The folder `a@small` would stand where the model `a` has, or may come to have, a slot."""
    for folder in PurePosixPath(found.name).parents if "@" in found.name else ():
        model, _, profile = str(folder).rpartition("@")
        if model in names and NAME.fullmatch(profile):
            refusal = f'its folder "{folder}" is named like a slot of "{model}". Rename the folder.'
            return replace(found, refusal=refusal)
    return found


class _Walk:
    def __init__(self, config: Config, allowed: AllowedPaths) -> None:
        self.config = config
        self.allowed = allowed
        self.mount_points = {mount.folder for mount in mounts()}
        self.files: list[str] = []
        self.checkpoints: list[str] = []
        self.unseen: dict[str, str] = {}
        self.mounts: list[str] = []
        self.folders: dict[str, str] = {}
        self.linked_to: Counter[str] = Counter()

    def folder(self, relative: str, trail: tuple[str, ...]) -> None:
        """`trail` holds the real path of this folder and of each one that led here."""
        stop_if_abandoned()
        path = self.config.models_dir / relative
        if len(trail) > DEEPEST_FOLDER:
            self.lose(relative, f"{path} is more than {DEEPEST_FOLDER} folders deep. Move it up.")
            return
        try:
            with os.scandir(path) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError as error:
            self.lose(relative, f"Cannot list {path}: {error.strerror}. Check its path and mode.")
            return
        self.folders[trail[-1]] = relative
        if relative and trail[-1] in self.mount_points:
            self.mounts.append(relative)
        for entry in entries:
            self.entry(entry, os.path.join(relative, entry.name), trail)

    def entry(self, entry: os.DirEntry[str], relative: str, trail: tuple[str, ...]) -> None:
        is_link = entry.is_symlink()
        is_folder = os.path.isdir(entry) if is_link else entry.is_dir()
        is_dangling = is_link and not os.path.exists(entry)
        was_folder = is_dangling and _has_slots_below(self.config, relative)
        is_model = not (is_folder or was_folder) and is_model_file(entry.name)
        if is_model and _is_included(self.config, relative):
            self.files.append(relative)
        if not (is_folder or is_link) and is_checkpoint(entry.name):
            self.checkpoints.append(relative)
        if not (is_folder or is_dangling) or _matches_any(relative, self.config.watch.ignore):
            return
        if is_folder:
            real = os.path.realpath(entry) if is_link else os.path.join(trail[-1], entry.name)
            if is_link and not self.allowed.contains(real):
                self.lose(relative, outside(relative, real))
            elif is_link and self.linked_to[real] >= MOST_LINKS_TO_A_FOLDER:
                self.lose(relative, f"Too many links lead to {real}. Remove some.")
            elif real not in trail:
                self.linked_to[real] += is_link
                self.folder(relative, (*trail, real))
        elif was_folder or not _is_a_models_own(Path(entry.path)):
            self.lose(relative, f'The link "{relative}" leads nowhere. Mend or remove it.')

    def lose(self, relative: str, why: str) -> None:
        self.unseen[relative] = printable(why)
