"""Pages that show the runs of a store. `goppi ui` serves them, and any ASGI app can mount them."""

from goppi.core.errors import needs_extra

with needs_extra("serve", "The viewer"):
    from goppi.viewer.access import Visitor, token_of, with_token
    from goppi.viewer.app import create_viewer

__all__ = ["Visitor", "create_viewer", "token_of", "with_token"]
