"""The stand-in's plan format, and the rules for where a plan loads."""

import struct
from typing import NamedTuple

from ._callbacks import Refusal
from ._journal import misbehaves
from ._machine import IS_RTX, VERSION, Gpu, dotted
from ._network import Tensor
from ._values import seal, unseal

_MAGIC = b"vtrt" if IS_RTX else b"ftrt"
_HEADER = struct.Struct("<4s12xQ4B")
_BY_DEFAULT = (80, 86, 89, 120, 121)
_LISTED = (75, *_BY_DEFAULT)


class Plan(NamedTuple):
    version: tuple[int, ...]
    gpu: Gpu
    digest: str
    settings: dict
    tensors: list[Tensor]
    model: bytes

    def serialize(self) -> bytes:
        fields = {name: getattr(self, name) for name in ("gpu", "digest", "settings", "tensors")}
        body = seal(fields, self.model)
        return _HEADER.pack(_MAGIC, IS_RTX * (_HEADER.size + len(body)), *self.version) + body


def read_plan(serialized: bytes) -> Plan:
    if not serialized.startswith(_MAGIC):
        raise Refusal(1, "Serialization assertion magicTagRead == kMAGIC_TAG failed.")
    unsealed = unseal(serialized[_HEADER.size :])
    if unsealed is None:
        raise Refusal(1, "Serialization assertion failed.Size or checksum does not match")
    fields, model = unsealed
    version = _HEADER.unpack_from(serialized)[2:]
    tensors = [Tensor(*tensor) for tensor in fields["tensors"]]
    return Plan(version, Gpu(*fields["gpu"]), fields["digest"], fields["settings"], tensors, model)


def check_loadable(plan: Plan, gpu: Gpu, host_code_allowed: bool) -> None:
    flags = plan.settings["flags"]
    version_compatible = "VERSION_COMPATIBLE" in flags
    if not (plan.version <= VERSION if version_compatible else plan.version == VERSION):
        raise Refusal(
            6,
            "The engine plan file is not compatible with this version of TensorRT, expecting "
            f"library version {dotted(VERSION)} got {dotted(plan.version)}, please rebuild.",
        )
    if version_compatible and "EXCLUDE_LEAN_RUNTIME" not in flags and not host_code_allowed:
        raise Refusal(
            4,
            "Cannot deserialize engine with lean runtime since "
            "IRuntime::getEngineHostCodeAllowed() is false",
        )
    portable = plan.settings["hardware_compatibility"] == "AMPERE_PLUS"
    if IS_RTX:
        _check_capabilities(plan, gpu)
    elif not (gpu.is_ampere_or_later if portable else plan.gpu.capability == gpu.capability):
        raise Refusal(
            6,
            "The engine plan file is generated on an incompatible device, expecting "
            f"compute {gpu.capability} got compute {plan.gpu.capability}, please rebuild.",
        )
    is_foreign = plan.gpu.driver != gpu.driver and misbehaves("refuse_other_drivers")
    if is_foreign or misbehaves("refuse_plans"):
        raise Refusal(10, "Engine deserialization failed.")


def _check_capabilities(plan: Plan, gpu: Gpu) -> None:
    """What the real library does on a GPU that it does not list is unknown, so a test chooses."""
    here, named = int(gpu.capability.replace(".", "")), plan.settings.get("capabilities", [])
    unlisted = misbehaves("unlisted_gpus_run")
    if named == ["CURRENT"]:
        runs = plan.gpu.capability == gpu.capability and (here in _LISTED or "current" in unlisted)
    elif named:
        runs = f"SM{here}" in named
    else:
        runs = here in _BY_DEFAULT or (here not in _LISTED and "default" in unlisted)
    if not runs:
        text = f"The engine cannot run on this GPU, which has compute capability {gpu.capability}."
        raise Refusal(6, text)
