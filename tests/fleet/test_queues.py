"""Which builders a job can reach."""

import pytest
from msgspec import structs

from tests.hosts.readings import H100, L4, rtx
from trtd.backends import backend_named
from trtd.backends.readings import Target, Trial
from trtd.config.schema import TargetConfig
from trtd.fleet.pool.messages import PoolBuildRequest, queues_of
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import Settings
from trtd.runtime.protocol import CURRENT_CAPABILITY


@pytest.mark.parametrize(
    ("ran_with", "precision"), [(CURRENT_CAPABILITY, "fp32"), ("default", "fp8")]
)
def test_an_engine_for_an_unlisted_gpu_goes_only_to_a_builder_with_that_gpu(ran_with, precision):
    library = structs.replace(rtx(), trials={H100.capability: Trial(ran_with)})
    host = backend_named(library.backend).host_facts(Settings(precision=precision), library, H100)
    recipe = Recipe(
        format=1, model="", backend=library.backend, library=library.version, cuda=13, host=host
    )
    request = PoolBuildRequest(
        key="", recipe=recipe, label="", sizes={}, driver=None, reuse="any", retune=False
    )
    builders = (Target("default", TargetConfig(), library, gpu) for gpu in (H100, L4, None))
    assert [request.queue in queues_of(builder) for builder in builders] == [True, False, False]
