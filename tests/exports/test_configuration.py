import re

import pytest

from trtd.base.errors import ConfigError
from trtd.config.loader import Origin, load

EXPORT = '[[exports]]\nkind = "triton"\n'
TO_TRITON = f'{EXPORT}repository = "triton"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[hooks]\non_publish = "echo done"', "no shell is used"),
        ('[hooks]\non_failure = ["echo", "\\u0000"]', "has a NUL"),
        ("[hooks]\ntimeout = 0", "longer than zero"),
        (EXPORT, 'the key "repository" is required'),
        (f'{EXPORT}repository = "models/triton"', "overlaps models_dir"),
        (f'{EXPORT}repository = "link/triton"', "overlaps models_dir"),
        (f'{EXPORT}repository = "."', "overlaps models_dir"),
        (f'{EXPORT}repository = "engines/triton"', "overlaps engines_dir"),
        (TO_TRITON * 2, "overlaps exports[1].repository"),
        (f'{TO_TRITON}target = "defualt"', 'Did you mean "default"?'),
        (f"{TO_TRITON}[targets.a]\n[targets.b]", "names no target"),
        (f'{TO_TRITON}names.a = "../a"', "cannot name a folder"),
        (f'{TO_TRITON}gpus = ["GPU-8f3c"]', "it takes no UUIDs"),
        (f"{TO_TRITON}gpus = []", "Leave it out"),
        (f"{TO_TRITON}gpus = [-1]", "like [0, 2]"),
        (f'{TO_TRITON}config.a = "dynamic_bathcing {{}}"', 'Did you mean "dynamic_batching"?'),
        (f'{TO_TRITON}config.a = "\\ndynamic_batching {{"', "config.a: line 2 is not valid pbtxt"),
        (f'{TO_TRITON}config.a = "max_batch_size: many"', "must hold whole numbers"),
        (f'{TO_TRITON}config.v1.5 = ""', "Quote a name that has a dot"),
        (f"{TO_TRITON}keep = 0", "1 or more"),
        (f'{TO_TRITON}url = "127.0.0.1:8000"', "HTTP address alone"),
        (f'{TO_TRITON}url = "http://me:secret@127.0.0.1"', "HTTP address alone"),
        (f'{TO_TRITON}url = "http://127.0.0.1:99999"', "exports[0].url"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(site, text, words):
    (site.root / "link").symlink_to(site.models)
    site.configure(text)
    with pytest.raises(ConfigError, match=re.escape(words)):
        load(Origin(str(site.config)))
