"""After an upgrade, and before the daemon has run, the stored report still counts."""

from trtd.config.loader import Origin, load
from trtd.status.stored import settings_digest

CONFIG = """
models_dir = "/srv/models"
engines_dir = "/srv/engines"
[targets.a]
gpus = []
[build]
verify = { min_cosine = 0.9 }
tf32 = false
[profiles.p]
batch = [1, 2, 4]
dims = { s = [1, 8, 16] }
inputs.x = "1x3"
[[overrides]]
match = "m"
build.workspace = "1GiB"
"""
RELEASED = "7941eee6817f5bf4beab76b6798b4b326c95b5f8d9b8622b1a5d1b8f7614a495"
CALIBRATED = "25aaed689a7d4fa2f891fcd01ee1ec7187622956ba63019b07096ab9b30fdcd5"


def test_a_later_key_changes_the_digest_of_the_settings_only_when_it_is_set(tmp_path):
    def digest(text):
        (tmp_path / "trtd.toml").write_text(text)
        return settings_digest(load(Origin(str(tmp_path / "trtd.toml"))))

    assert digest(CONFIG) == RELEASED
    assert digest(f"{CONFIG}build.repair = false") != RELEASED
    assert digest(f'{CONFIG}build.calibration.data = "/c.npz"') == CALIBRATED
