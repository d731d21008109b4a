"""What the fork server imports once, so that no worker has to wait for it."""

from rowforge.tools.faults import worker  # noqa: F401
from rowforge.torch_compat import import_tracer

import_tracer()
