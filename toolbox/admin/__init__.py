"""Django admin pages for tools and credentials. Forms write through `toolbox.actions`, never directly."""

from toolbox.admin import credentials, tools

__all__ = ["credentials", "tools"]
