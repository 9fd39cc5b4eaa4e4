#!/bin/sh
# Names a service, starts it, and then runs the container's command.
set -e
echo '127.0.0.1 oracle' | sudo tee -a /etc/hosts >/dev/null
python3 -m http.server --directory /srv 8000 >/dev/null 2>&1 &
exec "$@"
