#!/bin/sh
# Like many entrypoints, it starts a service whatever the command is.
touch /srv/app/started
exec python3 -m http.server
