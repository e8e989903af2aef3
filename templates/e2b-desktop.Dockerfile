FROM template:superserve/base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      adwaita-icon-theme chromium dbus-x11 fonts-dejavu-core fonts-liberation fonts-wqy-microhei libgtk-3-bin \
      librsvg2-common net-tools novnc scrot stterm thunar tigervnc-standalone-server x11-utils \
      x11-xserver-utils x11vnc xdg-utils xdotool xfce4-panel xfce4-session xfce4-settings \
      xfce4-terminal xfdesktop4 xfwm4 xvfb \
 && rm -rf /var/lib/apt/lists/* \
 && ln -s /usr/share/novnc /opt/noVNC
# Chromium's own sandbox needs namespaces that a sandbox cannot make, and the panel would ask for a layout.
# Chromium holds deleted files open, and gVisor can save those only if they are in memory.
RUN echo 'CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox --test-type --no-first-run --disable-gpu --password-store=basic"' \
      >/etc/chromium.d/sandbox \
 && echo 'export TMPDIR=/dev/shm' >>/etc/chromium.d/sandbox \
 && cp /etc/xdg/xfce4/panel/default.xml /etc/xdg/xfce4/xfconf/xfce-perchannel-xml/xfce4-panel.xml
# XFCE's own terminal and xterm do not work on gVisor.
RUN update-alternatives --set x-terminal-emulator /usr/bin/st
ENV LANG=C.UTF-8 NO_AT_BRIDGE=1
