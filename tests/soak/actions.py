"""What the soak does. Each action takes the world and the dice, and never chooses by timing."""

import json
import signal
import subprocess
import time

from tests.harness.clock import DAY
from tests.harness.namespace import fill
from tests.operating.steps import ended, spawn, stopped
from tests.soak.versions import model_of
from tests.soak.world import DISKS, PASSING, PLAIN, SERVED, SPLIT
from tests.standins.installed import NEW_RTX, OLD_RTX

# For a command to start and to exit, on a loaded machine.
SLACK = 15


def _version(dice):
    """Often one that has been stored, and may have been evicted."""
    return dice.choice([dice.randrange(4), dice.randrange(1 << 20)])


def rename_in(world, dice):
    world.deliver(dice.choice([*SERVED, PASSING]), _version(dice))


def write_in_place(world, dice):
    name, version = dice.choice(PLAIN), _version(dice)
    model = model_of(name, version)
    content, weights = model.SerializeToString(), model.graph.initializer[0].raw_data
    with (world.site.models / f"{name}.onnx").open("wb", buffering=0) as file:
        file.write(content.replace(weights, bytes(len(weights))))
        time.sleep(dice.uniform(0, 1.5))
        world.vouch_for(name, version)
        file.seek(0)
        file.write(content)


def preallocate_weights(world, dice):
    """The writer closes the file and stalls, so that only the checksum file tells."""
    version = _version(dice)
    weights = world.announce(version)
    data = world.site.drop(f"{SPLIT}.data", bytes(len(weights)))
    time.sleep(dice.uniform(0, 2))
    world.vouch_for(SPLIT, version)
    data.write_bytes(weights)


def drop_junk(world, dice):
    name = dice.choice(PLAIN)
    world.site.drop(f"{name}.onnx", model_of(name, 0).SerializeToString()[: dice.randrange(200)])
    world.latest[name] = None


def change_interface(world, dice):
    """It is held, and never accepted. Nobody vouches for its weights, so no reader may get them."""
    name = dice.choice(PLAIN)
    model = model_of(f"{name}, renamed", _version(dice))
    model.graph.input[0].name = model.graph.node[0].input[0] = "renamed"
    world.site.drop(f"{name}.onnx", model)
    world.latest[name] = None


def change_sidecar(world, dice):
    text = f"[profiles.default]\nbatch = [1, 1, {dice.choice([2, 4, 8])}]"
    world.site.drop(f"{dice.choice(SERVED)}.toml", text)


def remove_model(world, dice):
    (world.site.models / f"{PASSING}.onnx").unlink(missing_ok=True)
    world.latest.pop(PASSING, None)


def run_command(world, dice):
    name = dice.choice(SERVED)
    lines = ["status", "path {}", "explain {}", "logs {}", "rebuild {}", "cancel {}", "pause"]
    lines += ["resume", "resume", "reload", "audit", "audit --deep", "gc", "gc --retire"]
    world.command(*dice.choice(lines).format(name).split())


def wait(world, dice):
    world.command("wait", dice.choice(SERVED), "--timeout", "2s", limit=5 + SLACK)


def roll_back(world, dice):
    name = dice.choice(SERVED)
    world.pinned.pop(name, None)
    listed = json.loads(world.command("history", name, "--json").stdout).get("versions")
    to = ["--to", dice.choice(listed)["version"]] if dice.random() < 0.3 and listed else []
    if world.command("rollback", name, *to).returncode == 0:
        world.pinned[name] = world.version_served(name)


def change_library(world, dice):
    world.install(NEW_RTX if world.library == OLD_RTX else OLD_RTX)
    if dice.random() < 0.5:  # Or else other faults meet the rebuilds.
        world.check_survival()


def unpin(world, dice):
    name = dice.choice(SERVED)
    world.pinned.pop(name, None)
    world.command("unpin", name)


def build_beside(world, dice):
    """`trtd build` shares the daemon's store, and is often killed."""
    site, lifetime = world.site, dice.choice([None, dice.uniform(0.3, 1.5)])
    (site.root / "one.onnx").write_bytes(model_of("one", _version(dice)).SerializeToString())
    arguments = ("build", "one.onnx", "--config", site.config)
    if lifetime is None:
        world.command(*arguments, expect=(0, 1, 2))
        return
    with ended(spawn(site, *arguments, stdout=subprocess.DEVNULL)):
        time.sleep(lifetime)


def hang_up(world, dice):
    world.site.process.send_signal(signal.SIGHUP)


def freeze(world, dice):
    with stopped(world.site.process):
        rename_in(world, dice)
        world.command("wait", "--timeout", "1s", expect=[1], limit=1 + SLACK)


def restart(world, dice):
    world.restart(dice.choice([signal.SIGTERM, signal.SIGKILL]), loses_records=dice.random() < 0.3)


def fill_disk(world, dice):
    fill(world.site.root / dice.choice(DISKS) / "ballast", dice.choice([0, 0, 20_000, 400_000]))


def free_disks(world, dice):
    world.free_disks()


def set_clock(world, dice):
    year_1970 = DAY - time.time()
    world.clock.shift(dice.choice([0, 90, -90, 400 * DAY, -400 * DAY, year_1970]))


def delete_file(world, dice):
    names = ["state/control.sock", "state/lock", "engines/.store/lock", "engines/.store/alive"]
    (world.site.root / dice.choice([*names, "engines/.store/report.json"])).unlink(missing_ok=True)


WEIGHTS = {
    rename_in: 10,
    write_in_place: 3,
    preallocate_weights: 3,
    drop_junk: 2,
    change_interface: 3,
    change_library: 2,
    change_sidecar: 2,
    remove_model: 1,
    run_command: 10,
    wait: 2,
    roll_back: 4,
    unpin: 2,
    build_beside: 2,
    hang_up: 2,
    freeze: 1,
    restart: 3,
    fill_disk: 3,
    free_disks: 3,
    set_clock: 3,
    delete_file: 2,
}
