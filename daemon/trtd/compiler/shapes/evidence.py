"""The range that each axis should have, from all evidence but the graph's own limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trtd.compiler.shapes.roles import Role
from trtd.compiler.shapes.space import Span, Variable

DEFAULT_BATCH = (1, 1, 8)
USUAL_TOKENS, MOST_TOKENS = 128, 512
_PREPROCESSOR, _CONFIG = "preprocessor_config.json", "config.json"
_TOKENIZER, _METADATA = "tokenizer_config.json", "the model's metadata"
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
_LARGEST_STATED = 1 << 24  # Tokenizers write 1e30 for no limit.
_LONGEST_AUDIO, _USUAL_AUDIO, _USUAL_RATE = 30, 5, 16_000  # Seconds, and samples in one.


class Wanted(NamedTuple):
    span: Span
    reason: str
    is_guess: bool = False


class Fact(NamedTuple):
    value: int
    source: str


def _guess(span: Span, role: Role) -> Wanted:
    return Wanted(span, f"a guess, since nothing states the {role.value}", is_guess=True)


@dataclass
class Evidence:
    facts: Mapping[str, Mapping[str, int]]  # By file, then by dotted key.
    samples: Sequence[Mapping[str, tuple[int, ...]]] = ()  # The shapes of each, by input.
    encoded: dict[Role, Wanted] = field(default_factory=dict)  # What a decoder's encoder gives.
    is_cached_step: bool = False  # Another graph, or another branch, takes the prompt.

    def is_open(self, variable: Variable) -> bool:
        """Whether its max is only a guess. Samples show what is sent, and not what may be."""
        is_sized = variable.written or variable.role is Role.CHANNELS
        return not is_sized and self._stated(variable.role).is_guess

    def wanted(self, variable: Variable) -> Wanted:
        if variable.written:
            return Wanted(variable.written, "as written")
        stated, sampled = self._stated(variable.role), self.sampled(variable)
        if sampled is None:
            return stated
        (low, _, high), (least, usual, most) = stated.span, sampled.span
        reason = sampled.reason
        if low < least or high > most or (least == most and (low, high) != (least, most)):
            reason += f"; the rest is {'' if stated.is_guess else 'because '}{stated.reason}"
        return Wanted((min(low, least), usual, max(high, most)), reason)

    def sampled(self, variable: Variable) -> Wanted | None:
        """The least, the median and the greatest size among the samples."""
        given = self.samples[0] if self.samples else {}
        if not (places := [place for place in variable.places if place[0] in given]):
            return None
        name, position = places[0]
        sizes = sorted(shapes[name][position] for shapes in self.samples)
        least, most = sizes[0], sizes[-1]
        if variable.role is Role.BATCH and least == most:  # trtd chose it, and not the user.
            return None
        found = str(least) if least == most else f"{least} to {most}"
        return Wanted((least, sizes[len(sizes) // 2], most), f"the samples have {found}")

    def positions(self) -> Wanted:
        """How many tokens the model was made for."""
        stated = self._fact(_CONFIG, *_POSITION_KEYS), self._fact(_TOKENIZER, "model_max_length")
        if least := min(filter(None, stated), default=None):
            return Wanted((1, min(USUAL_TOKENS, least.value), least.value), least.source)
        return _guess((1, USUAL_TOKENS, MOST_TOKENS), Role.TOKENS)

    def _fact(self, file: str, *keys: str) -> Fact | None:
        """A key also counts inside a table, such as `text_config`, if it is not at the top."""
        facts = {k: v for k, v in self.facts.get(file, {}).items() if 0 < v < _LARGEST_STATED}
        nested = (name for key in keys for name in sorted(facts) if name.endswith(f".{key}"))
        name = next((name for name in (*keys, *nested) if name in facts), None)
        return Fact(facts[name], f"{file} has {name} = {facts[name]}") if name else None

    def _stated(self, role: Role) -> Wanted:
        if role in self.encoded:
            return self.encoded[role]
        if role is Role.BATCH:
            return Wanted(DEFAULT_BATCH, "a guess: the default batch", is_guess=True)
        if role is Role.ENCODED:
            return self._encoded()
        if role is Role.PAST:
            return (stated := self.positions())._replace(span=(0, *stated.span[1:]))
        if role is Role.CHANNELS:
            fact = self._fact(_CONFIG, "num_channels", "in_channels")
            return _exactly(fact) if fact else _guess((3, 3, 3), role)
        if role in (Role.HEIGHT, Role.WIDTH):
            return self._side(role)
        if role is Role.SAMPLES:
            return self._audio()
        if role is Role.FRAMES:
            fact = self._fact(_PREPROCESSOR, "nb_max_frames", "max_length")
            return _exactly(fact) if fact else _guess((1, 500, 3000), role)
        if role is Role.VIDEO:
            fact = self._fact(_CONFIG, "num_frames")
            return _around(fact, least=1) if fact else _guess((1, 16, 64), role)
        if role is Role.POINTS:
            return _guess((1, 1024, 16_384), role)
        stated = self.positions()
        return _guess(stated.span, role) if stated.is_guess else stated

    def _encoded(self) -> Wanted:
        if not (fact := self._fact(_CONFIG, "max_source_positions")):
            return self.positions()
        if self._fact(_PREPROCESSOR, "nb_max_frames"):  # Every input is padded to one length.
            return _exactly(fact)
        return Wanted((1, min(USUAL_TOKENS, fact.value), fact.value), fact.source)

    def _audio(self) -> Wanted:
        if fact := self._fact(_PREPROCESSOR, "n_samples"):
            return _exactly(fact)
        fact = self._fact(_PREPROCESSOR, "sampling_rate")
        rate = fact.value if fact else _USUAL_RATE
        reason = f"a guess: {_LONGEST_AUDIO} seconds at {rate} Hz"
        return Wanted((1, _USUAL_AUDIO * rate, _LONGEST_AUDIO * rate), reason, is_guess=True)

    def _side(self, role: Role) -> Wanted:
        side, index = ("height", 0) if role is Role.HEIGHT else ("width", 1)
        flags = self.facts.get(_PREPROCESSOR, {})

        def stated(*keys: str) -> Fact | None:
            return self._fact(_PREPROCESSOR, *keys)

        crop = stated(f"crop_size.{side}", "crop_size") if flags.get("do_center_crop", 1) else None
        if final := stated(f"pad_size.{side}") or crop:
            return _exactly(final)
        if flags.get("do_resize", 1):
            size = stated(f"size.{side}", "size")
            shortest = stated("size.shortest_edge")
            longest = stated("size.longest_edge", "max_size")
            if size and not longest and not flags.get("keep_aspect_ratio"):
                return _exactly(size)
            if longest:
                usual = min((shortest or size or longest).value, longest.value)
                return Wanted((min(32, usual), usual, longest.value), longest.source)
            if usual_size := size or shortest:
                return _around(usual_size)
        usual_size = self._fact(_METADATA, f"imgsz.{index}", "imgsz.0")
        if usual_size := usual_size or self._fact(_CONFIG, "image_size", "sample_size"):
            return _around(usual_size)
        return _guess((32, 224, 1344), role)


def _exactly(fact: Fact) -> Wanted:
    return Wanted((fact.value,) * 3, fact.source)


def _around(usual: Fact, least: int = 32) -> Wanted:
    span = (min(least, usual.value), usual.value, 2 * usual.value)
    return Wanted(span, f"{usual.source}; twice that is a guess")
