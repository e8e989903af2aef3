FROM template:e2b-desktop
COPY --chmod=755 <<'SCRIPT' /usr/local/bin/start-desktop
#!/bin/bash
# If one part ends, all start again. This X server can change its size, and has VNC built in.
rm -f /tmp/.X0-lock /tmp/.X11-unix/X0
Xtigervnc :0 -geometry 1280x800 -depth 24 -ac -SecurityTypes None -localhost -rfbport 5900 -AlwaysShared &
websockify --web /usr/share/novnc 6080 localhost:5900 &
for _ in {1..1200}; do xdpyinfo &>/dev/null && break || sleep 0.05; done
dbus-launch --exit-with-x11 xfce4-session &
wait -n
exit 1
SCRIPT
ENV DISPLAY=:0
USER user
WORKDIR /home/user
CMD ["start-desktop"]
