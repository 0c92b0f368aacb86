#!/bin/sh
# Builds the cap for glibc 2.17: build.sh PYTHON OUTPUT [x86_64|aarch64]. PYTHON must have the package ziglang.
set -eu
folder=$(dirname "$0")
"$1" -m ziglang cc -target "${3:-$(uname -m)}-linux-gnu.2.17" -std=c11 -O2 -s -shared -fPIC -fvisibility=hidden \
    -fno-strict-aliasing -Wall -Wextra -Werror -o "$2" "$folder"/*.c
