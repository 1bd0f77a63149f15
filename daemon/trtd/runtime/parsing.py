"""Asks TensorRT's parser which nodes of a graph it cannot take."""

from __future__ import annotations

from pathlib import Path

from trtd.runtime.bindings import trt
from trtd.runtime.failures import Unavailable
from trtd.runtime.messages import LOGGER, parser_failure
from trtd.runtime.settings import new_builder


def refused_nodes(model: Path) -> list[str]:
    """The names of the nodes that it blames. A fault that is no node's is left for the build.

    It lists every operator that it does not know, but stops at the first node that it cannot
    import, so ask again once these are cut out.
    """
    LOGGER.errors.clear()
    builder = new_builder()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if parser.parse_from_file(str(model)):
        return []
    if isinstance(failure := parser_failure(parser), Unavailable):
        raise failure
    names = (parser.get_error(index).node_name() for index in range(parser.num_errors))
    return list(dict.fromkeys(filter(None, names)))
