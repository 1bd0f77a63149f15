"""Finds published engines by name or by shape, and runs them. trtd's only public Python module.

    from trtd.client import Client

    engine = Client().engine("vision/resnet50", shapes={"pixels": (4, 3, 224, 224)})

Only the names in `__all__` are public. See docs/client.md.
"""

from trtd.base.errors import TrtdError
from trtd.client._client import Client
from trtd.client._engines import Engine, NoEngine, Pending
from trtd.client._session import Session

__all__ = ["Client", "Engine", "NoEngine", "Pending", "Session", "TrtdError"]
