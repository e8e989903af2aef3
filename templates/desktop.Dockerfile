FROM template:e2b-desktop
COPY --chmod=644 <<'GUARD' /usr/lib/python3/dist-packages/viewer_guard.py
from urllib.parse import urlsplit

from websockify.auth_plugins import AuthenticationError, BasePlugin


class Guard(BasePlugin):
    """A page in the desktop's own browser can reach the viewer, and must not take the desktop over."""

    def authenticate(self, headers, target_host, target_port):
        # The gateway has checked a request that it marks. A page cannot set that header.
        if "Origin" not in headers or "X-Forwarded-Proto" in headers:
            return
        page = urlsplit(headers["Origin"])
        if page.netloc != headers["Host"] or page.hostname not in ("localhost", "127.0.0.1"):
            raise AuthenticationError(response_code=403)
GUARD
COPY --chmod=755 <<'SCRIPT' /usr/local/bin/start-desktop
#!/bin/bash
# If one part ends, all start again. This X server can change its size, and has VNC built in.
rm -f /tmp/.X0-lock /tmp/.X11-unix/X0
Xtigervnc :0 -geometry 1280x800 -depth 24 -ac -SecurityTypes None -localhost -rfbport 5900 -AlwaysShared &
websockify --auth-plugin viewer_guard.Guard --web /usr/share/novnc 6080 localhost:5900 &
for _ in {1..1200}; do xdpyinfo &>/dev/null && break || sleep 0.05; done
dbus-launch --exit-with-x11 xfce4-session &
wait -n
exit 1
SCRIPT
ENV DISPLAY=:0
USER user
WORKDIR /home/user
CMD ["start-desktop"]
