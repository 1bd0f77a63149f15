"""Exports of a combined plan whose slots do not all hold the same entry."""

from pathlib import Path

from tests.harness.models import scale_model

COMBINE = "[build]\ncombine_profiles = true\n"
SHORT, LONG = "[profiles.short]\nbatch = [1, 1, 4]\n", "[profiles.long]\nbatch = [1, 16, 32]\n"


def test_a_plan_that_a_slot_serves_stays_exported_whatever_its_first_slot_holds(site, repository):
    def exported():
        site.wait("--exported")
        names = [name for name in repository.models() if repository.versions(name)]
        return {name: repository.plan(name, repository.versions(name)[-1]) for name in names}

    def plan(profile):
        return site.engine(f"a@{profile}").read_bytes()

    site.configure(repository.table(), retire_after="0s")
    site.drop("a.toml", SHORT + LONG)
    site.drop("a.onnx", scale_model())
    site.start().wait("--exported")
    site.drop("a.toml", COMBINE + SHORT + LONG)
    site.eventually(lambda: exported() == {"a": plan("long")})
    strategy = repository.config("a").parameters["execution_context_allocation_strategy"]
    assert strategy.string_value == "ON_PROFILE_CHANGE"

    site.trtd("rollback", "a@short")  # To a plan of its own.
    assert exported() == {"a__short": plan("short"), "a": plan("long")}
    site.trtd("unpin", "a")
    site.wait()

    site.drop("a.toml", COMBINE + LONG + SHORT)
    site.wait("--exported")
    site.trtd("rollback", "a@long")  # Each slot's plan now starts with the other's profile.
    site.eventually(lambda: exported() == {"a": plan("long")})
    site.trtd("unpin", "a")
    site.wait()

    site.drop("a.toml", COMBINE + SHORT + "[profiles.huge]\nbatch = 64")
    site.wait()
    site.eventually(lambda: not site.row("a@long"))
    site.trtd("rollback", "a@short")  # To a plan whose first profile has retired.
    assert exported() == {"a": plan("short"), "a__huge": plan("huge")}
    withdrawn = {Path(event["model"]).name for event in site.events("withdrew an export")}
    assert withdrawn == {"a__short", "a__long"}


def test_waiting_for_a_later_profile_names_the_held_slot_that_is_exported(site, repository):
    site.configure(repository.table())
    site.drop("a.toml", f'{COMBINE}on_interface_change = "hold"\n{SHORT}{LONG}')
    site.drop("a.onnx", scale_model())
    site.start().wait("--exported")
    site.drop("a.onnx", scale_model(shape=("batch", 32)))
    site.until("a@long", held=True)
    site.trtd("accept", "a@long")
    waited = site.trtd("wait", "a@long", "--exported", "--timeout", "1s", expect=1)
    assert "exported from a@short, which has yet to publish it" in waited.stderr
