#!/bin/sh
# Install the Debian packages that the tests need: for the real node of `make e2e`, the monitoring checks and the page.
# On a host with systemd, Debian starts Prometheus as a service. The tests do not use that.
set -eu

packages="buildah busybox-static chromium conntrack containernetworking-plugins gcc iproute2 iptables libc6-dev
mmdebstrap patchelf prometheus runc"

missing=""
for package in $packages; do
    [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ]; then
    echo "$0: run this as root to install:$missing" >&2
    exit 1
fi
apt-get update --quiet
# shellcheck disable=SC2086 # one argument for each package
DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends $missing
