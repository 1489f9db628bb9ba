#!/bin/sh
# Stands in for a sandbox-exec that can't compile its profile.
echo "sandbox-exec: unbound variable: made-up" >&2
exit 65
