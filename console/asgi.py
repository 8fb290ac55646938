from django.core.asgi import get_asgi_application

from console.bootstrap import use_settings

use_settings()
_pages = get_asgi_application()  # Sets Django up, which the imports below need.

from channels.routing import ProtocolTypeRouter  # noqa: E402

from console import socket_urls  # noqa: E402
from console.accounts.sockets import guarded_router  # noqa: E402

application = ProtocolTypeRouter({"http": _pages, "websocket": guarded_router(socket_urls.urlpatterns)})
